"""What users call. Each command is one of these functions."""
