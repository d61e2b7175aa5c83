"""From tensor operators to scalar loop bodies."""
