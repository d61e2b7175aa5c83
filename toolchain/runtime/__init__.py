"""The C ABI, its C++ sources and the Python loader. Imports no torch."""
