"""Running generated Python where it can do no harm. docs/reference/sandbox.md has the threat model."""
