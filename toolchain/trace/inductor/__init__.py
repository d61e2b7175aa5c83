"""Reads what Inductor wrote: AOTInductor packages and TORCH_TRACE logs, and also trace folders."""
