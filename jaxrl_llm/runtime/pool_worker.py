"""One worker of a pool: a JSON line in, a JSON line out. It and the script that it serves import nothing of ours.

It sets an alarm for each job and leaves the signal's default action, so the kernel ends it even inside a C
call, even if its parent is gone. The clock thus starts when the work does.
"""

import json
import logging
import os
import runpy
import signal
import sys
import warnings


def serve(script: str) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals the whole job, which has a step to finish
    logging.disable()  # math-verify warns that its own time-outs are off
    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as nowhere:
        replies, sys.stdout = sys.stdout, nowhere
        functions = runpy.run_path(script)
        print("ready", file=replies, flush=True)
        for line in sys.stdin:
            name, arguments, timeout = json.loads(line)
            signal.setitimer(signal.ITIMER_REAL, timeout)
            result = functions[name](*arguments)
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
