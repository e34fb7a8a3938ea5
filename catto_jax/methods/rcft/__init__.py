"""RCFT: a second stage of training that pulls confidence to each bin's accuracy."""
