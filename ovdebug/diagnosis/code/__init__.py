"""The steps that run no model: templates, tokenizers, settings, and GenAI's code around its models."""
