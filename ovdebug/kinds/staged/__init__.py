"""What the pipelines share whose work has several stages: code around an IR, or between several."""
