import zlib

PRESETS = ["bread", "hpt", "luffy", "prefix_rft", "ruscarl", "srft"]
SETTINGS = {
    "bread": {"beta": 0.04, "threshold": 1.06},  # which most groups miss
    "hpt": {"gate": 0.4},
    "ruscarl": {"beta": 0.04, "midpoint": 0.6, "steepness": 5.0},
}


def judge(conversations):
    return [("yes", "no")[zlib.crc32(turns[-1]["content"].encode()) % 2] for turns in conversations]


def shared(name, job):
    if name != "ruscarl":
        return {}
    rubric = ["a", "e i", {"criterion": "x", "points": -1}]
    data = job["data"] | {"train": [row | {"rubric": rubric} for row in job["data"]["train"]]}
    return {"data": data, "judge": judge, "reward": ["rubric"] if job["reward"] else []}
