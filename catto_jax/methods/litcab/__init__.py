"""LitCab: one layer on a frozen model calibrates its free-text answers."""
