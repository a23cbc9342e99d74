"""Beam search and Monte Carlo tree search over a response's steps, guided by a value or process reward model.

A response that a search finds is not a sample of the policy, and has no log-probs. So the searches return rows of data,
for SFT or for preference pairs.
"""

from jaxrl_llm.evaluation.tree_search import beam, mcts

__all__ = ["beam", "mcts"]
