"""Tests of the device GPU: a real one, or the software one that `make test-gpu` brings."""

# For the tiny Llama, this has no near tie in 20 steps, which f16 could turn either way.
PROMPT = "Name the air blue?"
