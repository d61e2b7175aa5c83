"""The CUDA back end: loop kernels to Triton, and Triton to cubins."""
