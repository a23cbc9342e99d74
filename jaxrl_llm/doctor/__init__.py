"""`jaxrl-llm doctor` checks and times a new machine, with random weights and no network access.

`runner` runs the checks of `kernel_checks` and `model_checks`. `report` defines what they record and print, and
`machine` describes the machine without identifying it.
"""
