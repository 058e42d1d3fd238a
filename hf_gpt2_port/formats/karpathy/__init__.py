"""nanoGPT, build-nanogpt and minGPT, which share their tensors' names."""
