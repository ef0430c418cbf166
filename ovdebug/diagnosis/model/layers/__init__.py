"""Each layer's own error, and which of those errors are faults."""
