"""From what a user names as SOURCE to a module and its example inputs."""
