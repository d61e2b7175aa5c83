"""The tools as functions that return typed results. The `tc` commands only parse arguments and print these."""
