"""Tests of the device GPU: a real one, or the software one that `make test-gpu` brings."""
