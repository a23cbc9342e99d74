PRESETS = ["scalerl"]


def own(name, job):
    """A notice that fits the short limit, for a model whose prompt opens its thinking; and prompts that retire."""
    parts = {
        "rollout": {"name": "with_interruption", "text": "so", "opening": "<bot>", "closing": "z"},
        "prompts": {"name": "Unsolved", "solved": 0.75},
    }
    return name == "scalerl" and {"method": job["method"] | parts}
