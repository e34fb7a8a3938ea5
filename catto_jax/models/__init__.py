"""The decoder, its weights and their place on the devices."""

import logging

# On import transformers warns that "models won't be available", which is not so of ours.
logging.getLogger("transformers").addFilter(
    lambda record: "PyTorch was not found" not in record.getMessage()
)
