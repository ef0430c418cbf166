"""The ways in. Each only makes subjects: from a case, from a model and flags, or from a bundle."""
