from hf_gpt2_port.cli import run

run()
