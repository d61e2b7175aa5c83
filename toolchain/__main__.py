"""`python -m toolchain` is `tc`."""

from toolchain.cli.main import main

main(prog_name="python -m toolchain")
