"""Measures a machine's compute and bandwidth ceilings. Needs neither PyTorch nor a compiler."""
