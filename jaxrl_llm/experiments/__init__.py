"""Experiments that rest on exact runs: forks, replays of a step, sweeps, and comparisons of two methods' gradients."""
