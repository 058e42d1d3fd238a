"""Mutated files give a model or our own error, and nothing else.

`make fuzz` runs many more rounds, under a memory cap.
"""

import argparse
import json
import math
import os
import pickle
import random
import shutil
import signal
import struct
import zipfile
import zlib
from contextlib import suppress
from functools import partial

import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port.containers import tf_index
from hf_gpt2_port.tokenization.split_patterns import PATTERNS
from tests.support.cases import CASES, ROOT
from tests.support.models import Call, gpt2
from tests.support.tokenizers import write_ranks, write_vocab_txt

# Running out of memory on a small file would be a fault of ours.
BAD_INPUT = (hf_gpt2_port.CheckpointError, hf_gpt2_port.UsageError, hf_gpt2_port.NetworkError)
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
SECONDS_EACH = 20
AWKWARD = [
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff" * 4,
    b"\xff" * 8,
    struct.pack("<i", 2**31 - 1),
    b"[",
    b"null",
    b"-1",
]
# The case, the file, and how many of its first bytes hold structure.
TARGETS = [
    ("openai-tf-sliced", "model.ckpt.index", None),
    ("openai-tf-sharded", "model.ckpt.index", None),
    ("llmc-v1", "gpt2.bin", 32),
    ("transformer-lm-2019", "model.pt", 4500),
    ("transformer-lm-pickled", "model.pkl", None),
    ("nanogpt-bias", "ckpt.pt", None),
    ("hf-trainer-lightning", "epoch=0-step=500.ckpt", None),
    ("megatron-v2", "checkpoints/iter_0000100/mp_rank_00/model_optim_rng.pt", None),
    ("nanogpt-char", "data/shakespeare_char/meta.pkl", None),
    ("hf-flax-sharded", "flax_model-00001-of-00003.msgpack", 120),
    ("hf-flax-chunked", "flax_model.msgpack", None),
    ("transformer-lm", "sp.model", 4000),
    ("hf-bin-sharded", "tokenizer_config.json", None),
    ("hf-flax", "config.json", None),
    ("fsdp-dcp", "checkpoint-1/pytorch_model_fsdp_0/.metadata", None),
    ("fsdp-dcp", "checkpoint-1/pytorch_model_fsdp_0/__0_0.distcp", 900),
    ("megatron-core-b", "iter_0000010/.metadata", None),
    ("deepspeed-zero3-frozen", "global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt", None),
    ("deepspeed-zero3-frozen", "global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt", None),
    ("peft-patterns", "adapter/adapter_model.safetensors", 3500),
    ("peft-patterns", "adapter/adapter_config.json", None),
    ("fairseq-learned", "checkpoint_best.pt", None),
    ("transformer-lens-lnpre", "model.pth", None),
    ("keras-hub-sharded", "model.weights.json", None),
]


def mutated(data, span, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 6])):
        # In msgpack the structure lies between the arrays, and always follows a name.
        names = [
            n
            for word in (b"kernel", b"bias", b"shape", b"chunks")
            if (n := data.find(word, chance.randrange(len(data)))) > 0
        ]
        at = (
            chance.choice(names) + chance.randrange(-4, 24)
            if names and span is None and chance.random() < 0.5
            else chance.randrange(min(span or len(data), len(data)))
        )
        other = chance.randrange(len(data))
        new = chance.choice(
            [
                chance.randbytes(1),
                chance.choice(AWKWARD),
                data[other : other + chance.randrange(1, 12)],
            ]
        )
        data[at : at + chance.choice([len(new), len(new), len(new), 0, 9])] = new
    return bytes(data)


def rewrite_pickle(path, members, chance):
    """With a checksum that fits, so that the mutation reaches the parser."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(
                name, mutated(data, None, chance) if name.endswith("data.pkl") else data
            )


@pytest.fixture
def time_limit():
    def give_up(*_):
        raise SystemExit(f"one file took more than {SECONDS_EACH} s")

    previous = signal.signal(signal.SIGALRM, give_up)
    yield lambda: signal.alarm(SECONDS_EACH)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)


class AnyChecksum(int):
    def __ne__(self, other):
        return False


@pytest.mark.parametrize(("name", "file", "span"), TARGETS)
def test_a_mutated_file_gives_a_model_or_our_error(
    name, file, span, tmp_path, monkeypatch, time_limit
):
    case, path = CASES[name], tmp_path / "in" / file
    source, original = case.copy(tmp_path / "in"), path.read_bytes()
    members = None
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
    # Or the index's own checksum would stop nearly every mutation at the door.
    checksum = tf_index.masked_crc
    monkeypatch.setattr(tf_index, "masked_crc", lambda data: AnyChecksum(checksum(data)))

    case.assert_loads_from(source, pad_vocab=False)  # so that refusing everything cannot pass
    accepted = 0
    for round in range(ROUNDS):
        chance = random.Random(zlib.crc32(f"{name}/{round}".encode()))
        path.unlink()  # the last round's mapping may still be alive
        if members and round % 4:
            rewrite_pickle(path, members, chance)
        else:
            path.write_bytes(mutated(original, span, chance))
        time_limit()
        with suppress(*BAD_INPUT):
            hf_gpt2_port.load(source, pad_vocab=False, **case.options)
            accepted += 1
    assert accepted < ROUNDS


def write_plain_pickle(path):
    path.write_bytes(pickle.dumps(gpt2(n_layer=1, n_embd=4, vocab_size=8)))


def write_from_a_tpu(path):
    rebuild, state = (
        torch._utils._rebuild_device_tensor_from_numpy,
        gpt2(n_layer=1, n_embd=4, vocab_size=8).state_dict(),
    )
    calls = {key: Call(rebuild, t.numpy(), t.dtype, "xla:0", False) for key, t in state.items()}
    torch.save(calls, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("plain.pkl", write_plain_pickle),
        ("tpu.pt", write_from_a_tpu),
        ("vocab.txt", write_vocab_txt),
        ("own.tiktoken", lambda path: write_ranks(path, PATTERNS["cl100k"])),
        (
            "tok.model",
            lambda path: shutil.copy(
                CASES["nanogpt-own-tokenizer"].folder / "data/own/tok.model", path
            ),
        ),
    ],
)
def test_a_mutated_file_of_our_own_making(name, write, tmp_path, time_limit):
    path, state = tmp_path / name, gpt2(vocab_size=512).state_dict()
    is_weights = name.endswith((".pkl", ".pt"))
    read = partial(
        hf_gpt2_port.inspect,
        path if is_weights else state,
        n_head=4,
        tokenizer=not is_weights and path,
    )
    write(path)
    original = path.read_bytes()
    assert not read().needs
    for round in range(ROUNDS):
        path.unlink()
        path.write_bytes(mutated(original, len(original), random.Random(f"{name}/{round}")))
        time_limit()
        with suppress(*BAD_INPUT):
            read()


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    0.5,
    math.nan,
    "",
    "x",
    "\ud800",
    "../x",
    [],
    [1],
    [[]],
    {},
    {"a": 1},
]


def with_one_odd_value(tree, chance, odd_values):
    """Well-formed, but not what the trainer would have written."""
    places, pending = [], [tree]
    while pending:
        node = pending.pop()
        node = vars(node) if isinstance(node, argparse.Namespace) else node
        keys = (
            list(node)
            if isinstance(node, dict)
            else range(len(node))
            if isinstance(node, list)
            else ()
        )
        for key in keys if len(keys) < 200 else keys[:3]:
            places.append((node, key))
            pending.append(node[key])
    node, key = chance.choice(places)
    node[key] = chance.choice(odd_values)
    return tree


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("transformer-lm-tf", "run/params.json"),
        ("mingpt", "config.json"),
        ("keras-hub", "config.json"),
        ("hf-flax", "config.json"),
        ("hf-flax", "generation_config.json"),
        ("hf-flax", "tokenizer.json"),
        ("hf-flax", "tokenizer_config.json"),
        ("hf-bin-sharded", "special_tokens_map.json"),
        ("hf-bin-sharded", "added_tokens.json"),
        ("nanogpt-2023-01", "ckpt.pt"),
        ("scratch-lora", "model.pth"),
        ("loralib-nlg", "e2e/model.20.pt"),
        ("peft-state-dict", "model.pt"),
        ("peft-patterns", "adapter/adapter_config.json"),
        ("transformer-lens", "model.pth"),
        ("fairseq-lm", "checkpoints/checkpoint_last.pt"),
        ("deepspeed-zero3-frozen", "global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("megatron-v1-tp2", "checkpoints/iter_0000100/mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_a_value_of_the_wrong_kind_gives_a_folder_or_our_error(name, file, tmp_path, time_limit):
    case, path = CASES[name], tmp_path / "in" / file
    source = case.copy(tmp_path / "in")
    tensors = [torch.ones(shape) for shape in ((), (0,), (16,), (0, 16), (16, 16), (1, 1, 1))]
    hf_gpt2_port.convert(source, tmp_path / "whole", **case.options)
    case.assert_loads_from(tmp_path / "whole", lora_scale=None)
    for round in range(ROUNDS // 5):
        chance = random.Random(zlib.crc32(f"{name}/{file}/{round}".encode()))
        path.unlink()
        if file.endswith(".json"):
            tree = json.loads((case.folder / file).read_bytes())
            path.write_text(json.dumps(with_one_odd_value(tree, chance, ODD_VALUES)))
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):
                tree = torch.load(case.folder / file)
            torch.save(with_one_odd_value(tree, chance, ODD_VALUES + tensors), path)
        time_limit()
        out = tmp_path / f"out{round}"
        try:
            hf_gpt2_port.convert(source, out, **case.options)
        except hf_gpt2_port.PortError:
            assert not out.exists()
        else:
            assert (out / "config.json").exists()
            shutil.rmtree(out)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("minbpe-regex/input/tok.model", 320),
        ("tiktoken-pickle/input/tokenizer/tokenizer.pkl", 384),
        ("bytes-vocab-merges-pickles/input/vocab.pkl", 321),
        ("bytes-vocab-merges-pickles/input/merges.pkl", 321),
        ("table-as-json/input/char_tokenizer.json", 52),
    ],
)
def test_a_mutated_table_of_tokens(name, rows, tmp_path, time_limit):
    reported = ROOT / "tests" / "reported" / name
    path = shutil.copytree(reported.parent, tmp_path / "input") / reported.name
    state, original = gpt2(vocab_size=rows).state_dict(), reported.read_bytes()
    read = partial(hf_gpt2_port.inspect, state, n_head=4, tokenizer=path, split_pattern="gpt2")
    assert read().tokenizer
    for round in range(ROUNDS):
        path.write_bytes(mutated(original, len(original), random.Random(f"{name}/{round}")))
        time_limit()
        with suppress(*BAD_INPUT):
            read()
