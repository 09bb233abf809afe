"""How the ranks' figures reach one another."""
