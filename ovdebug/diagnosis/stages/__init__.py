"""The ladder for pipelines of several stages: GenAI's own code, each IR, and the user's calls."""
