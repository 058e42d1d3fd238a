"""The files that transformers has written, for PyTorch, TensorFlow and Flax, and mlx-lm's."""
