"""Orders launches, names kernels and lays out the arena."""
