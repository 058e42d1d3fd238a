"""Compare a Hugging Face folder with a Checkpoint, and name what differs."""
