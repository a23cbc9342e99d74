"""Rewards that check a response by rule: answers, formats, instructions, code and tool use."""
