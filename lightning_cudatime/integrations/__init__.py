"""One adapter for each kind of loop. It tells a session what the loop is doing."""
