"""The kernels of torchvision's operators whose loops depend on the data, in C++ and in Triton."""
