"""Hugging Face models as a source: `hf:ORG/NAME[@REVISION]` or `hf:FOLDER`."""
