"""Upload a converted folder to the Hugging Face Hub: `gpt2-port push`."""

from hf_gpt2_port.cli import run

if __name__ == "__main__":
    run("push")
