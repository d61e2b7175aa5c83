"""Compiles and tunes Triton kernels that tc did not generate."""
