import tiny

PRESETS = ["em_ft", "em_rl", "empo", "intuitor", "seed_grpo", "ttrl"]
SETTINGS = {"seed_grpo": {"alpha": 0.9}}


def shared(name, job):
    return name in ("ttrl", "empo", "seed_grpo") and {"rollout": job["rollout"] | tiny.FEW_ANSWERS}
