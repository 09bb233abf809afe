"""A run on disk: its files, their writing and their reading. docs/run-folder.md has the format."""
