"""A grid of training runs: which they are, running them, and their results."""
