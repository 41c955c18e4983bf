"""The trainer, its loops and its callbacks."""
