"""Any IR, run on given inputs."""
