"""One rank's iterations as figures that add up, and as a short row. It imports no torch."""
