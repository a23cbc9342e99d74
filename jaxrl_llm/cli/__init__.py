"""The `jaxrl-llm` command."""
