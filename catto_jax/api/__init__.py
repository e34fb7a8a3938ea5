"""The Python interface. The commands and the methods call these same functions."""
