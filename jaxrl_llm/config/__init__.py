"""From YAML, overrides or keywords to a checked job."""
