"""Direct confidence alignment: a model learns to state the confidence that it has."""
