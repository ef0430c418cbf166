"""One file per question. Each has `ask(case)`, which yields findings."""
