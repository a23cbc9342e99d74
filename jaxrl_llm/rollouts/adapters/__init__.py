"""This package runs environments and tools that were written for other libraries.

docs/how-to/environments.md is its manual. Each adapter imports its library only when it is used.
"""
