"""What the exported program says about its dynamic sizes: their symbols, bounds and guards."""
