"""Search over a response's steps, guided by a value or process model.

What it finds is no sample of the policy, and has no log-probs: it returns rows of data, for SFT or for pairs.
"""

from jaxrl_llm.evaluation.tree_search import beam, mcts

__all__ = ["beam", "mcts"]
