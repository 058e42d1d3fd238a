"""Read GPT-2 off the recorded operations of one forward pass, with no use of names.

`trace.py` records a pass, as a graph of which any stretch can be replayed on chosen inputs.
`anatomy.py` finds the parts of GPT-2 in it by how they behave, and `weights.py` measures the
affine maps between those. docs/your-own-model.md explains the method.
"""
