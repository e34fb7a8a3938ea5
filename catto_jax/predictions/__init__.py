"""Reading, matching, grading and calibrating a model's answers."""
