"""Processes, files, folders, caches and errors."""
