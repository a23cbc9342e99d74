"""One worker process of a `Pool`. It reads each job as a JSON line, and writes each result as a JSON line.

This file runs by its path. Neither it nor the script that it serves imports anything from this package.

The worker sets an alarm for each job and keeps the signal's default action. So the kernel ends a job that takes too
long, even inside a C call or after the parent has died, and the time limit starts when the work starts.
"""

import json
import logging
import os
import runpy
import signal
import sys
import warnings


def serve(script: str) -> None:
    """Run the functions of `script` that the jobs name, until standard input closes."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    # A scheduler sends SIGTERM to every process of a run, but the run still has a step to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.disable()  # math-verify warns that its own time-outs are off.
    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as devnull:
        replies = sys.stdout
        sys.stdout = devnull  # What the script prints must not mix with the replies.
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
