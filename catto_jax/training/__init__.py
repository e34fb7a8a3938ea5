"""The objective, the update, the loop and what a run stores."""
