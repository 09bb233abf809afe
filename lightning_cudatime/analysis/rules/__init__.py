"""One file for each kind of finding: its test, its thresholds, its cost, its words and its cure."""
