"""`jaxrl-llm doctor`: checks and timings for a new machine, with random weights and no network."""
