"""Loads and exports a model for `--task generate`."""
