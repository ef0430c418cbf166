"""The user's calls against the baseline, and the search for the features that a fault needs."""
