"""`VLMPipeline`, against transformers' processor and model."""
