"""From files to records, tokens and packed batches."""
