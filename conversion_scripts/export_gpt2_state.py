"""Export a GPT-2 checkpoint to a trainer's format: `gpt2-port export`."""

from hf_gpt2_port.cli import run

if __name__ == "__main__":
    run("export")
