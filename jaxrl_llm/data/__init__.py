"""From files, hub names and Python objects to tokenised examples."""
