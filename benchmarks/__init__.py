"""Times tc beside its peers: `python -m benchmarks.run --help`."""
