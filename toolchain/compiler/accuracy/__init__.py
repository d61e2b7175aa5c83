"""Runs the tensor graph on real inputs: to calibrate `--quantize`, and to find the layers that it harms."""
