"""Provenance records, queries and the files that tlparse reads. Imports no torch."""
