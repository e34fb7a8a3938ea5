"""Task calibration: beliefs are calibrated for the decisions that are made of them."""
