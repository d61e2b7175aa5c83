"""Finds the codes and the scales of a model that arrives quantised, which the front end left as plain operators."""
