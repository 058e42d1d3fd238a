"""Each limit in docs/safety.md, at its value and just past it."""

import base64
import io
import json
import pickle
import re
import shutil
import struct
import tarfile
import zipfile

import h5py
import msgpack
import pytest
import sentencepiece
import torch

import hf_gpt2_port
from hf_gpt2_port import PortError
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.tokenization.character_map import character_map
from tests.containers.test_sharded import save_distributed
from tests.support.cases import CASES, ROOT, edit_json
from tests.support.models import gpt2, saved

PAST = "past the limit"
WEIGHTS = {"a.b": torch.ones(1)}


def said(source, **options):
    """The error, or nothing. Being no GPT-2 is the usual one here."""
    try:
        hf_gpt2_port.inspect(source, **options)
    except PortError as error:
        return str(error)
    return ""


def nested(depth, wrap, inner=1):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def written(path, data):
    path.write_bytes(data)
    return path


def zipped(folder, **members):
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return folder / "a.zip"


def tar_of(folder, count):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for n in range(count):
            archive.addfile(tarfile.TarInfo(str(n)))
    return folder / "a.tar"


def hdf5_of(folder, count):
    with h5py.File(folder / "w.h5", "w") as file:
        for n in range(count):
            file[str(n)] = [1.0]
    return folder / "w.h5"


def with_side_file(folder, size):
    CASES["transformer-lm"].copy(folder / "run")
    path = folder / "run/params.json"
    (folder / "run/sp.model").unlink()
    return written(path, path.read_bytes().ljust(size)).parent


def llmc_with(folder, layers=1, width=1):
    header = struct.pack("<8i992x", 20240326, 3, 1, 1, layers, 1, width, 1)
    return written(folder / "model.bin", header)


def with_blocks(folder, count):
    state = gpt2().state_dict()
    last = {k.replace("h.1.", f"h.{count - 1}."): t for k, t in state.items()}
    return saved(last, folder / "w.pt")


def fairseq_with(folder, context):
    run = {"model": torch.load(CASES["fairseq-lm"].source, weights_only=False)["model"]}
    return saved(run | {"args": {"tokens_per_sample": context}}, folder / "w.pt")


def with_tokenizer(folder, name, data, **settings):
    gpt2().save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return written(folder / name, data)


def sp_model(folder, symbols=0, rules=0):
    model, table = io.BytesIO(), folder / "rules.tsv"
    table.write_text(
        "".join(f"61 {0x4E00 + n:X}\t{0x5E00 + n:X}\n" for n in range(rules)) + "41\t61\n"
    )
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abc"]),
        model_writer=model,
        model_type="char",
        user_defined_symbols=[f"<{n}>" for n in range(symbols)],
        normalization_rule_tsv=str(table),
        minloglevel=2,
    )
    return model.getvalue()


def tokenizer_error(folder, name, data, **settings):
    return said(folder, tokenizer=with_tokenizer(folder, name, data, **settings))


def ranks_with(length):
    tokens = [bytes([n]) for n in range(256)] + [b"a" * length]
    return b"".join(b"%s %d\n" % (base64.b64encode(t), n) for n, t in enumerate(tokens))


# For each limit: the value to try it at, if its own is too slow, and ways to have that many.
WAYS = {
    "NESTING": (
        None,
        lambda f, n: said(saved({"model": WEIGHTS, "x": nested(n - 1, lambda v: [v])}, f / "w.pt")),
        lambda f, n: said(
            saved({"model": WEIGHTS, "x": nested(n - 1, lambda v: {"k": v})}, f / "w.pt")
        ),
        lambda f, n: said(saved(nested(n - 1, lambda v: {"model": v}, WEIGHTS), f / "w.pt")),
        lambda f, n: said(written(f / "w.pkl", pickle.dumps(nested(n, lambda v: (v,))))),
        lambda f, n: said(
            written(f / "w.msgpack", msgpack.packb(nested(n, lambda v: {"params": v})))
        ),
    ),
    "ENTRIES": (
        40,
        lambda f, n: said(saved({f"a.{k}": torch.ones(1) for k in range(n)}, f / "w.pt")),
        lambda f, n: said(hdf5_of(f, n)),
        lambda f, n: said(save_distributed({f"a.{k}": torch.ones(1) for k in range(n)}, f / "d")),
    ),
    "NAME_LENGTH": (
        None,
        lambda f, n: said(saved({"a.".ljust(n, "b"): torch.ones(1)}, f / "w.pt")),
        lambda f, n: tokenizer_error(f, "a.tiktoken", ranks_with(n)),
    ),
    "AXES": (None, lambda f, n: said(saved({"a.b": torch.ones([1] * n)}, f / "w.pt"))),
    "LAYERS": (
        None,
        lambda f, n: said(llmc_with(f, layers=n)),
        lambda f, n: said(with_blocks(f, n), format="transformers"),
    ),
    "AXIS_LENGTH": (None, lambda f, n: said(llmc_with(f, width=n))),
    "COMPUTED_POSITIONS": (None, lambda f, n: said(fairseq_with(f, n))),
    "SLICES": (
        None,
        lambda f, n: said(
            saved(
                {"module": {"a.b": torch.ones(0)}, "dp_world_size": n, "mp_world_size": 1},
                f / "w.pt",
            )
        ),
    ),
    "PICKLE_STEPS": (
        99,
        lambda f, n: said(written(f / "w.pkl", b"\x80\x02" + b"N" * (n - 2) + b".")),
    ),
    "PICKLE_BYTES": (
        99,
        lambda f, n: said(written(f / "w.pkl", b"\x80\x02" + b"N" * (n - 3) + b".")),
    ),
    "ARCHIVE_MEMBERS": (
        9,
        lambda f, n: said(zipped(f, **{str(k): "" for k in range(n)})),
        lambda f, n: said(tar_of(f, n)),
    ),
    "ARCHIVE_ALLOWANCE": (2**20, lambda f, n: said(zipped(f, a=bytes(n)))),
    "ARCHIVE_BYTES": (999, lambda f, n: said(zipped(f, a=bytes(n)))),
    "SIDE_FILE_BYTES": (9999, lambda f, n: said(with_side_file(f, n))),
    "SYMBOLS": (
        9,
        lambda f, n: tokenizer_error(f, "sp.model", sp_model(f, symbols=n)),
        lambda f, n: tokenizer_error(
            f, "spiece.model", sp_model(f), tokenizer_class="T5Tokenizer", extra_ids=n
        ),
    ),
    "ODD_RULES": (None, lambda f, n: tokenizer_error(f, "sp.model", sp_model(f, rules=n))),
}


@pytest.mark.parametrize(
    ("name", "way"), [(name, n) for name, ways in WAYS.items() for n in range(1, len(ways))]
)
@pytest.mark.parametrize("excess", [0, 1])
def test_a_limit(name, way, excess, tmp_path, monkeypatch):
    limit = WAYS[name][0] or getattr(limits, name)
    monkeypatch.setattr(limits, name, limit)
    message = WAYS[name][way](tmp_path, limit + excess)
    assert (f"{PAST} of {limit:,}" in message) if excess else (PAST not in message), message


@pytest.mark.parametrize("excess", [0, 1])
def test_a_token_that_merges_make(excess, tmp_path):
    doubling = [f"{n} {n}" for n in (97, *range(256, 256 + limits.MERGED_BYTES.bit_length() - 2))]
    lines = ["minbpe v1", "", "0", *doubling, *[f"{255 + len(doubling)} 97"] * excess]
    message = tokenizer_error(tmp_path, "a.model", "\n".join(lines).encode())
    assert ("too long" in message) == bool(excess)


@pytest.mark.parametrize("excess", [0, 1])
def test_the_ratio_of_an_archive(excess, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_ALLOWANCE", 0)
    path = zipped(tmp_path, a=bytes(10**5))
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = bytes(10**5 // limits.ARCHIVE_RATIO - path.stat().st_size - excess)
    assert (PAST in said(path)) == bool(excess)


@pytest.mark.parametrize(
    ("name", "case", "words"),
    [
        ("INDEX_BYTES", "openai-tf", "bytes"),
        ("SLICES", "openai-tf-sliced", "slices"),
        ("SLICES", "fsdp-dcp", "ranks"),
        ("SLICES", "megatron-tp2-pp2", "ranks"),
        ("RULE_STEPS", "transformer-lm", "steps"),
    ],
)
def test_a_limit_that_a_real_file_just_meets(name, case, words, monkeypatch):
    def error_at(limit):
        character_map.cache_clear()
        monkeypatch.setattr(limits, name, limit)
        return said(CASES[case].source)

    passing, failing = getattr(limits, name), 0
    while passing - failing > 1:
        middle = (passing + failing) // 2 if name != "SLICES" else failing + 1
        passing, failing = (passing, middle) if error_at(middle) else (middle, failing)
    assert re.search(rf"has {passing:,} {words}.*{PAST} of {failing:,}", error_at(failing))


@pytest.mark.parametrize(
    ("pattern", "is_allowed"),
    [("x" * 200, True), ("x" * 201, False), ("x?" * 4, True), ("x?" * 5, False)],
)
def test_an_adapters_pattern(pattern, is_allowed, tmp_path):
    source = CASES["peft-lora"].copy(tmp_path / "in")
    edit_json(next(source.rglob("adapter_config.json")), rank_pattern={pattern: 4})
    assert bool(said(source, **CASES["peft-lora"].options)) != is_allowed


@pytest.mark.parametrize("excess", [0, 1])
def test_a_search(excess, tmp_path, monkeypatch):
    deep = tmp_path.joinpath(*"d" * (limits.SEARCH_DEPTH + excess))
    shutil.copytree(CASES["transformer-lm"].folder, deep)
    assert ("no checkpoint" in said(tmp_path)) == bool(excess)
    monkeypatch.setattr(limits, "SEARCH_FILES", len(list(deep.iterdir())) - excess)
    assert ("too many to search" in said(deep)) == bool(excess)


def test_the_page_has_these_values():
    table = (
        (ROOT / "docs/safety.md").read_text().partition("| What | Limit |")[2].partition("\n\n")[0]
    )
    units = {"MiB": 2**20, "GiB": 2**30, "": 1}
    found = re.findall(r"(\d[\d,]*) ?(MiB|GiB|)", table.replace("2²⁴", str(2**24)))
    stated = {int(number.replace(",", "")) * units[unit] for number, unit in found}
    assert {value for name, value in vars(limits).items() if name.isupper()} <= stated
