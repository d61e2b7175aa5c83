"""The .tc file format: write, read and check. Imports no torch."""
