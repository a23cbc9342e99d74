PRESETS = ["s_grpo", "treepo", "vineppo"]
SETTINGS = {
    "s_grpo": {"interruption": "so:", "closing": "e"},
    "treepo": {"depth": 4},
    "vineppo": {"samples": 2, "separator": "e"},
}
