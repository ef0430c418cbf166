"""References from PyTorch. No other package imports torch."""
