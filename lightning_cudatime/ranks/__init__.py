"""How the ranks' figures get to one another."""
