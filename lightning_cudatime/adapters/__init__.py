"""What drives the engine: Lightning's Trainer, or a loop of the user's own."""
