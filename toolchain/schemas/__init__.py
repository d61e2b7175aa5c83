"""JSON Schemas of the manifest and of each `--json` document."""
