"""`python -m toolchain.schemas` writes this folder's schemas from the types that define the documents."""

from pathlib import Path

from toolchain.schemas.generate import schema_files

for name, text in schema_files().items():
    Path(__file__).with_name(name).write_bytes(text)
