"""The Checkpoint, its tensors and vocabulary, and a reference forward pass on it."""
