"""The process that every stage runs in: multi-host collectives, compilation, settings, signals and workers."""
