"""From a file to a tree of lazy tensors and plain values. Nothing here knows GPT-2."""
