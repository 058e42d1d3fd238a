"""Load a converted folder with stock transformers alone, and print a sample."""

import sys

from transformers import logging, pipeline, set_seed

logging.disable_progress_bar()
set_seed(0)
generate = pipeline("text-generation", sys.argv[1])
print(generate("KING\nMy lord,", max_new_tokens=24)[0]["generated_text"])
