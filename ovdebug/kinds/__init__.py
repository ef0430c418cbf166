"""What differs by the kind of model: its calls, its reference, and how two of its results are compared."""
