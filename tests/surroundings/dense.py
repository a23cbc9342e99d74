import zlib

PRESETS = ["cot_ro", "prime", "pure"]
SETTINGS = {"pure": {"beta": 0.04}}


def by_step(response_steps):
    return [[zlib.crc32(step.encode()) % 7 / 7 - 0.3 for step in steps] for steps in response_steps]


def shared(name, job):
    return name != "prime" and {"reward": [job["reward"][0], {"name": by_step, "step_separator": "e"}]}
