"""This package turns files, hub datasets and Python objects into tokenised examples, before the first step.

A row passes through these modules in order:

1. `sources` and `readers` read the row, and `columns` normalises its column names.
2. `row_formats` finds the row's prompt and the responses that the method trains on.
3. `chat_templates` and `assistant_turns` render the row as text, and `passages` tokenises that text.
4. `encoding` builds the loss mask, and `dataset` collects the results as `examples.Example` records.
"""
