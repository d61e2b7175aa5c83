"""`toolchain.repro`: captures one launch, and writes it as a program of its own."""
