"""From what a user names (a path, hf:org/name, openai:124M or a module) to a Checkpoint."""
