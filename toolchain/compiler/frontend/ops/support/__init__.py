"""Helpers that several lowerings share. They register no operator."""
