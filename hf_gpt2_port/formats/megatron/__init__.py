"""NVIDIA's Megatron-LM."""
