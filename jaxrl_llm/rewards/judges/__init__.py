"""Language models as judges (LLM-as-a-judge), and the rewards that ask them.

`judge` defines the interface, which `endpoint` implements for a server and `local` for a model on the mesh.
`questions` builds the prompts. `grading` holds the rewards for one response, and `comparisons` those for two.
"""
