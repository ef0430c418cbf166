"""Element types, conversion, description, statistics, previews and building inputs."""
