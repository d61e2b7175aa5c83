"""The provenance record, and the files that hold it."""
