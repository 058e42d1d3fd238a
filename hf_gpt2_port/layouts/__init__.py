"""Layouts: how some code spells and arranges each of Hugging Face's tensors."""
