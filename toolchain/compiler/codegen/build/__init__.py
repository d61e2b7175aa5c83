"""Runs the C++ compiler and the linker, through the build cache."""
