"""Models by evaluation sets."""
