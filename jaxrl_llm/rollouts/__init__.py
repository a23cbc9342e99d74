"""How responses are made and scored."""
