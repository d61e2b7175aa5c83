"""For each family of operators, how `expand` builds it from those that map to one loop kernel."""
