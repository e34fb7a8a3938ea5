"""Comparing results that differ only by which rows were computed together."""

import pytest


def nearly(value):
    """Equal to the same JSON value, but for the last digits of its fractions."""
    if isinstance(value, dict):
        return {name: nearly(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(nearly, value))
    return pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value
