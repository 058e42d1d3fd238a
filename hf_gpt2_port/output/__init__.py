"""Writing a Hugging Face folder, and putting any output in place whole or not at all."""
