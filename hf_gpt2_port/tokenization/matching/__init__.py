"""Find the stock tokenizer that gives the same ids and text as the user's own code, and prove it.

`search.py` has the steps. docs/your-own-tokenizer.md describes the method.
"""
