"""`check`: makes workloads for a model that has no known fault, and hands those that fail to the diagnosis."""
