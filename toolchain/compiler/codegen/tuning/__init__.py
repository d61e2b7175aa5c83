"""What the tuners of both back ends share."""
