"""From a model to the functional tensor graph."""
