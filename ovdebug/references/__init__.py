"""What a model is compared with: its original, an export, a trace, or itself."""
