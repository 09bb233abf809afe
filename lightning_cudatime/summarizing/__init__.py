"""All ranks' figures into the summary."""
