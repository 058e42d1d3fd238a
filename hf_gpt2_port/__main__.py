"""`python -m hf_gpt2_port` is the gpt2-port command."""

from hf_gpt2_port.cli import run

run()
