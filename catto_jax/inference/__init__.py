"""Running a model without training it."""
