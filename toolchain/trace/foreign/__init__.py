"""Builds that are no tc artifact: AOTInductor packages, TORCH_TRACE logs and trace folders. They are only parsed."""
