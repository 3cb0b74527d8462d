"""Which entries of a linear map's results depend on which inputs."""
