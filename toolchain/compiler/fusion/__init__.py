"""Decides which values get memory and which share a kernel."""
