"""Tolerances, comparison and assignment."""
