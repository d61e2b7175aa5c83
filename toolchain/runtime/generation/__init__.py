"""Drives the functions of an artifact that generates. Like the rest of the runtime, it needs no PyTorch."""
