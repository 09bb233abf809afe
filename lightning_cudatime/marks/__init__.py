"""What one rank measures while its loop runs."""
