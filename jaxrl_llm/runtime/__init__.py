"""What every stage stands on: several hosts as one run, compilation, process settings, signals and workers."""
