"""What every operator's lowering is written with: the registry, the builder, values and sizes."""
