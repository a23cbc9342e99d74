PRESETS = ["ada_grpo", "grpo_lambda", "grpo_lead", "lcpo"]
SETTINGS = {
    "ada_grpo": {"beta": 0.04, "tags": ("a", "e")},
    "grpo_lambda": {"beta": 0.04, "alpha": 2.0, "fraction": 0.5},
    "grpo_lead": {"beta": 0.04},
    "lcpo": {"beta": 0.04, "alpha": 0.1},
}
