"""`tc verify`: compares an artifact with eager, and finds the launch that is to blame."""
