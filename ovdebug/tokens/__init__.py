"""Token display and logit metrics."""
