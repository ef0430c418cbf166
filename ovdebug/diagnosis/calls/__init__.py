"""The top rung: the user's calls against the baseline."""
