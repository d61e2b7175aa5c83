"""Questions that are answered from a build's provenance."""
