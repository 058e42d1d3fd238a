"""Uploading a folder to the Hugging Face Hub."""
