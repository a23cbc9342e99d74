"""The parts of a layer: a mixer, through which tokens meet, and a feed-forward part, which sees one token at a time.

A part is a frozen record of sizes and choices. It lists its own weights with their sharding, computes with them, and
says how much memory and arithmetic that takes.
"""
