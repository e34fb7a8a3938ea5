"""Models by evaluation sets: scoring each cell once, and the tables made of them."""
