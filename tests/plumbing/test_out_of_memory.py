"""Too little memory is reported as that, in the words of whichever library ran into it."""

import errno
import os
import subprocess
import sys

import pytest
import torch
from safetensors import SafetensorError

import hf_gpt2_port
from tests.support.cases import CASES, refusal
from tests.support.models import gpt2

UNDER_A_LIMIT = """
import resource, sys
import hf_gpt2_port.operations.convert, hf_gpt2_port.verification.written
from hf_gpt2_port.cli import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
sys.exit(main(sys.argv[1:]))
"""


def from_torch():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


ERRORS = {
    "python": MemoryError,
    "mmap": lambda: OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
    "torch": from_torch,
    "rust": lambda: SafetensorError("I/O error: Cannot allocate memory (os error 12)"),
}


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize(
    "place",
    [
        "hf_gpt2_port.containers.source_files.map_file",
        "hf_gpt2_port.containers.pickles._Machine.play",
        "hf_gpt2_port.tokenization.sentence_piece.SentencePieceProcessor",
        "transformers.GPT2LMHeadModel.save_pretrained",
        "transformers.AutoTokenizer.from_pretrained",
    ],
)
def test_it_is_never_called_damage_or_a_failed_write(place, kind, out, monkeypatch):
    def fail(*_, **__):
        raise ERRORS[kind]()

    monkeypatch.setattr(place, fail)
    message = refusal(CASES["transformer-lm"].source, out)
    assert message.startswith("There is not enough memory.") and "--max-shard-size" in message


def test_a_search_does_not_pass_over_what_it_had_no_memory_for(tmp_path, monkeypatch):
    torch.save(gpt2().state_dict(), tmp_path / "mine.weights")
    monkeypatch.setattr("hf_gpt2_port.containers.pickles._Machine.play", lambda *_: bytes(2**60))
    with pytest.raises(MemoryError, match="not enough"):
        hf_gpt2_port.load(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_under_a_real_limit(out):
    arguments = ["convert", "-i", CASES["transformer-lm"].source, "-o", out, "--pad-vocab", 2**22]
    command = [sys.executable, "-c", UNDER_A_LIMIT, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr.startswith("error: There is not enough memory."), done.stderr
    assert done.returncode == 1 and not list(out.parent.iterdir())
