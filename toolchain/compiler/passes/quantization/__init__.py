"""Quantised products and embeddings: those that a model brings, and those that `--quantize` makes."""
