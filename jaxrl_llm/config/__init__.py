"""Turns YAML, overrides or keywords into a checked job, before any weights load.

`yaml_text` reads the text, and `schema` checks its keys and types. Each `*_config` module turns one key into objects.
`build_task` and `build_job` assemble those objects, and `launch` starts or resumes the run.
"""
