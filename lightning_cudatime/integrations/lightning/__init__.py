"""The adapter for a Lightning Trainer. Every private name of Lightning is in this folder."""
