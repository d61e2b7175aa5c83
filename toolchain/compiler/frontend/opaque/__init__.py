"""Calls whose meaning is not in tc: custom operators, Triton kernels and collectives."""
