"""The decoder, its weights and their place on the devices."""
