"""Timed runs, joined to launches and source lines."""
