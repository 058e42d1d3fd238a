"""Download OpenAI's original GPT-2 files: `gpt2-port download`."""

from hf_gpt2_port.cli import run

if __name__ == "__main__":
    run("download")
