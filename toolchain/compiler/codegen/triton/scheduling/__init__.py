"""Chooses how each kernel is tiled and threaded, from the kernel and the GPU's architecture."""
