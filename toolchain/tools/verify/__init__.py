"""`toolchain.verify`: compares an artifact with eager PyTorch, and finds the first launch that goes wrong."""
