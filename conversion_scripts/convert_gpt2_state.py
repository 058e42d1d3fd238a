"""Convert a GPT-2 checkpoint to a verified Hugging Face folder: `gpt2-port convert`."""

from hf_gpt2_port.cli import run

if __name__ == "__main__":
    run("convert")
