"""An OpenAI-compatible HTTP server, for agents in training and for `jaxrl-llm serve`.

Start with `server.py`, which passes each request to its key's `Session`. `histories.py` keeps the sampled tokens exact.
"""
