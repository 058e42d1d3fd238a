"""Run a training script, in the guarded child process, until it is about to train its model.

Start reading at `searching.py`. docs/your-own-model.md describes what the user sees.
"""
