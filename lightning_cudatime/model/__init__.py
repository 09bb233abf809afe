"""Plain data that every other folder shares: the phases, the stored schema and the keys."""
