"""Writes Triton source for a kernel under a schedule."""
