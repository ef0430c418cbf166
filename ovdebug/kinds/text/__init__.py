"""Text generation, in `LLMPipeline` and `ContinuousBatchingPipeline`."""
