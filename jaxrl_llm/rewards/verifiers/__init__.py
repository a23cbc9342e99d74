"""The rule-based rewards, which check a response without asking a model.

`answers` compares final answers with a dataset's, by the rules in `answer_matching`. `code` runs generated code against
the tests that `code_tests` reads. The other modules are `format_and_language`, `instructions` (IFEval),
`generated_tasks`, `objects` (boxes and counts), `self_assessment` and `tool_use`.
"""
