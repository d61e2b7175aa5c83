"""What tc reads from PyTorch's exported programs. Both `export` and `frontend` build on it."""
