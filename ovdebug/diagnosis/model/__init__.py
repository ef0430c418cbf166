"""The model against its reference: weights, layers, settings and kernels. Each file's `ask` gives findings."""
