"""tc: an ahead-of-time compiler and profiler for PyTorch models."""
