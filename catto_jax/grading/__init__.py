"""Whether a reply answers a question rightly. A grader is a function of the two."""
