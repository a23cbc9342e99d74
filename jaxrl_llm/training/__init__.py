"""Training: one loop that runs every method, and knows none by name.

Start with `step.py`, which is one step from top to bottom. `loop.py` repeats that step, and evaluates, logs and saves
around it. `learner.py` turns a scored batch into new weights.
"""
