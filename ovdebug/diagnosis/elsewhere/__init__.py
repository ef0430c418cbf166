"""Judging replies that GenAI did not make here. They take the place of its replay."""
