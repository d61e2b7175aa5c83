"""Operator lowerings, one module per family. docs/extending.md explains how to write one."""
