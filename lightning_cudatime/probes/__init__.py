"""The only code that wraps anything of Lightning or torch, or uses their private names."""
