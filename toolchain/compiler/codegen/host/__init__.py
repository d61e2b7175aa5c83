"""The wrapper: host code that checks sizes and launches the kernels."""
