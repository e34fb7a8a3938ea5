"""From files and rows to records."""
