import math
import struct

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_gpt2_port
from hf_gpt2_port import CheckpointError, UsageError, score
from hf_gpt2_port.model import reference
from hf_gpt2_port.operations.pipeline import prepare
from hf_gpt2_port.operations.session import reading
from tests.support.cases import CASES, contents, for_cases
from tests.support.models import gpt2
from tests.support.runs import CHARACTER_CASE, cut, drawn, loss_of, stock

SOURCE, CONTEXT = CHARACTER_CASE.source, 32
TEXT = "To be, or not to be, that is the question.\nDer Bär läuft über die Straße.\n" * 9


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "my secret notes.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


def as_npy(ids, path):
    np.save(path.with_suffix(".npy"), ids)
    return path.with_suffix(".npy")


@for_cases("nanogpt-char", "transformer-lm", "transformer-lm-projected", "openai-tf-half")
def test_the_loss_is_that_of_stock_transformers_on_the_folder(case, text, out):
    converted = hf_gpt2_port.convert(case.source, out, text=text).verification
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(out)(TEXT, verbose=False)["input_ids"]
    loss, tokens = loss_of(model, cut(ids, model.config.n_positions))
    for found in (converted, score(case.source, text=text).to_dict(), vars(score(out, text=text))):
        assert (found["loss"], found["tokens"]) == (pytest.approx(loss, abs=1e-4), tokens)
        assert found["perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)
        assert not found.get("loss_error")


def test_a_cast_folder_gets_its_own_loss(text, out):
    found = hf_gpt2_port.convert(SOURCE, out, text=text, dtype="bfloat16").verification["loss"]
    assert found == pytest.approx(score(out, text=text).loss) != score(SOURCE, text=text).loss


def test_the_data_leaves_no_trace_in_the_folder(text, out):
    hf_gpt2_port.convert(SOURCE, out, text=text)
    written = b"".join(contents(out).values())
    assert b"on the data given, loss" in written
    assert not any(part in written for part in (b"secret", b"question", bytes(text.parent)))


@pytest.mark.parametrize(
    "encoded",
    [
        lambda ids: ids.astype("<u2").tobytes(),
        lambda ids: ids.astype("<i4").tobytes(),
        lambda ids: ids.astype("<i8").tobytes(),
        lambda ids: struct.pack("<3i1012x", 20240520, 1, len(ids)) + ids.astype("<u2").tobytes(),
        lambda ids: struct.pack("<3i1012x", 20240801, 7, len(ids)) + ids.astype("<u4").tobytes(),
        lambda ids: ids.astype("u1"),
        lambda ids: ids.astype(">i8")[None],
    ],
)
def test_each_kind_of_token_file(encoded, tmp_path):
    ids, path = drawn()[:1000], tmp_path / "val.bin"
    data = encoded(ids)
    if isinstance(data, bytes):
        path.write_bytes(data)
    else:
        path = as_npy(data, path)
    found, (loss, tokens) = (
        score(SOURCE, tokens=path),
        loss_of(stock("nanogpt-char"), cut(ids, CONTEXT)),
    )
    assert (found.loss, found.tokens) == (pytest.approx(loss, abs=1e-5), tokens)


def test_a_large_file_of_ids_is_sampled_from_end_to_end(tmp_path):
    ids = np.concatenate([drawn()[: 90 * CONTEXT], drawn()[: 90 * CONTEXT][::-1]])
    found = score(SOURCE, tokens=as_npy(ids, tmp_path / "ids"), max_tokens=20 * CONTEXT)
    loss, tokens = loss_of(stock("nanogpt-char"), cut(ids, CONTEXT)[4::9])
    assert (found.loss, found.tokens) == (pytest.approx(loss, abs=1e-5), tokens)
    assert found.loss_error > 0
    assert "sampled evenly" in str(found)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("budget", [2000, 10**6])
def test_a_long_text_is_read_in_parts(newline, budget, text, monkeypatch):
    text.write_text(TEXT * 30 + TEXT[::-1] * 30, encoding="utf-8-sig", newline=newline)
    whole = score(SOURCE, text=text)
    monkeypatch.setattr("hf_gpt2_port.tokenization.windows.CHARACTERS_AT_ONCE", 1000)
    found = score(SOURCE, text=text, max_tokens=budget)
    if budget > whole.tokens:
        assert found == whole
    else:
        assert found.tokens == budget // CONTEXT * (CONTEXT - 1)
        assert abs(found.loss - whole.loss) < 3 * found.loss_error < 0.5


def test_a_text_as_windows_saves_it(text):
    clean = score(SOURCE, text=text)
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert score(SOURCE, text=text) == clean


@pytest.mark.parametrize(
    ("option", "name", "data", "cause"),
    [
        ("text", "a.txt", "To bé".encode(), "has 'é', for which"),
        ("text", "a.txt", "Bär".encode("latin-1"), "not UTF-8"),
        ("text", "a.txt", "To be".encode("utf-16-le"), "not UTF-8"),
        ("text", "a.txt", b"", "fewer than two tokens"),
        ("text", "a.txt", b"T", "fewer than two tokens"),
        ("tokens", "a.txt", b"To be!", "no .bin or .npy"),
        ("tokens", "a.bin", b"PK\x03\x04 a torch file", "no .bin or .npy"),
        ("tokens", "a.bin", b"", "empty"),
        ("tokens", "a.bin", b"\1\0\2", "middle of a 16-bit id"),
        ("tokens", "a.bin", struct.pack("<3H", 1, 72, 2), "has the id 72, but"),
        ("tokens", "a.bin", struct.pack("<3i1020x", 20240520, 1, 9), "truncated"),
        ("tokens", "a.npy", np.array([1, -100, 2]), "has the id -100"),
        ("tokens", "a.npy", np.ones((3, 4), int), r"shape \(3, 4\)"),
        ("tokens", "a.npy", np.ones(4), "float64"),
        ("tokens", "a.npy", np.array([[1], [2, 3]], object), "not a .npy file of numbers"),
    ],
)
def test_bad_data_is_named(option, name, data, cause, tmp_path):
    path = tmp_path / name
    path.write_bytes(data) if isinstance(data, bytes) else np.save(path, data)
    with pytest.raises(CheckpointError, match=f"{name}.*{cause}"):
        score(SOURCE, **{option: path})


def test_options_that_do_not_fit(text):
    for source, options, cause in [
        (SOURCE, {}, "Pass text= or tokens="),
        (SOURCE, {"text": text, "tokens": text}, "Leave one out"),
        (SOURCE, {"text": TEXT}, "is not a file"),
        (SOURCE, {"text": text, "tokenizer": False}, "no tokenizer"),
        (SOURCE, {"text": text, "device": "abacus"}, "Pass device='cpu'"),
        (CASES["scratch-classifier"].source, {"text": text, "n_head": 4}, "classifier"),
    ]:
        with pytest.raises(UsageError, match=cause):
            score(source, **options)


def test_a_module_with_a_loss_no_better_than_guessing(tmp_path):
    model, ids = gpt2(), drawn()[:200]
    found = score(model, tokens=as_npy(ids, tmp_path / "ids"))
    assert found.loss == pytest.approx(loss_of(model, cut(ids, 16))[0], abs=1e-5)
    assert "no better than guessing" in str(found)


def test_all_the_arithmetic_is_on_the_chosen_device():
    with reading(SOURCE, {}) as session:
        found = reference.losses(
            prepare(session).checkpoint, torch.ones(2, 9).long(), torch.device("meta")
        )
    assert (found.device.type, found.shape) == ("meta", (2, 8))
