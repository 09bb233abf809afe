"""What one rank measures. It knows no framework, no other rank and no file."""
