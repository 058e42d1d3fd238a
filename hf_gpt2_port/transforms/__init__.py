"""Functions from one Checkpoint to the next, shared by all formats."""
