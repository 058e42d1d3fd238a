"""Each trainer's tokenizer, as the contents of a tokenizer.json."""
