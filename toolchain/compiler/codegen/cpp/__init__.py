"""The CPU back end: loop kernels to vectorised, threaded C++."""
