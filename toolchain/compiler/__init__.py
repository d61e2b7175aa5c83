"""The compiler: one subpackage per stage."""
