import jaxrl_llm as jr

PRESETS = ["adarft", "gfpo", "pods", "repo", "srpo"]
SETTINGS = {
    "adarft": {"beta": 0.0, "rate": 200.0, "goal": 0.1},
    "srpo": {"beta": 0.04},
    "gfpo": {"beta": 0.04, "fraction": 0.75},
    "pods": {"beta": 0.04},
    "repo": {"beta": 0.04, "replays": 2, "capacity": 4},
}


def shared(name, job):
    rows = [row | {"difficulty": 20 * n} for n, row in enumerate(job["data"]["train"])]
    return name == "adarft" and {"data": job["data"] | {"train": rows}}


def own(name, job):
    """The forms that have state, which three steps must reach."""
    if name == "srpo":
        return {"method": job["method"] | {"prompts": jr.prompts.Unsolved(solved=0.5)}}
    return name == "gfpo" and {
        "method": job["method"] | {"advantage": jr.kernels.AdaptiveConcise(fraction=1.0, warmup=2)}
    }
