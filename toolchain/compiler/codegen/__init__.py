"""Source generation: kernels for each back end, and the wrapper that launches them."""
