"""JSON Schemas of the manifest and of each `--json` document. `python -m toolchain.schemas` writes them."""
