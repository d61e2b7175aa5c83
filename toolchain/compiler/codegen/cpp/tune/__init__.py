"""`--tune` on the CPU: the cache blocking of matrix products. An untuned build uses none of this."""
