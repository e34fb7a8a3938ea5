"""A folder for each paper's method."""
