"""GenAI's own pipelines, with taps in place."""
