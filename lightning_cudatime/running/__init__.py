"""One run from its start to its report: a session, the other ranks, the monitor and the files."""
