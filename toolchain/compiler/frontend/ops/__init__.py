"""Operator lowerings, one module per family. `registry` explains how to write one."""
