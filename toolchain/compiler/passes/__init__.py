"""Rewrites of the tensor graph."""
