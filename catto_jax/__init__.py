"""Preference tuning in JAX that keeps a language model's confidence honest."""

__version__ = "0.1.0"
