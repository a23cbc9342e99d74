"""What runs in the sandbox, as the top-level package `inside`. It imports the standard library alone."""
