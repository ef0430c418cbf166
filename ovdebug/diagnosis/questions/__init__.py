"""One file per question. Each has `ask`, which takes an inquiry or one of its stages, and yields findings."""
