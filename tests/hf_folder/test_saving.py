import hashlib
import json
import re
import subprocess
import sys
import weakref
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, pipeline

import hf_gpt2_port
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.hf_folder.saving import batches, save_folder
from hf_gpt2_port.hf_folder.stock_model import build_model
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.sources.reading import read_source
from tests.support.cases import CASES, ROOT, TOLERANCE, contents, refusal
from tests.support.models import IDS, book_model, gpt2, saved

INDEX = "model.safetensors.index.json"


def test_each_tensor_is_computed_once_and_no_more_than_the_shard_size_is_held(tmp_path, out):
    checkpoint = read_source(CASES["openai-tf"].source, SourceFiles(tmp_path), {}).finished()
    loaded, held = [], []

    def watched(tensor):
        def load():
            values = tensor.owned()
            loaded.append(weakref.ref(values))
            held.append(sum(ref().nbytes for ref in loaded if ref() is not None))
            return values

        return replace(tensor, load=load)

    save_folder(
        checkpoint.with_tensors({n: watched(t) for n, t in checkpoint.tensors.items()}),
        out,
        100_000,
    )
    assert len(loaded) == len(checkpoint.tensors)
    assert max(held) <= 100_000 < sum(t.nbytes for t in checkpoint.tensors.values()) / 2
    assert CASES["openai-tf"].error(AutoModelForCausalLM.from_pretrained(out)) < TOLERANCE


@pytest.mark.parametrize("size", [1, 5_000, 10**9])
@pytest.mark.parametrize("is_tied", [True, False])
def test_the_files_are_those_of_one_call_to_save_pretrained(size, is_tied, tmp_path, out):
    """Apart from which shard a tensor is in."""
    gpt2(tie_word_embeddings=is_tied).save_pretrained(tmp_path / "in")
    hf_gpt2_port.convert(tmp_path / "in", out, max_shard_size=size)
    hf_gpt2_port.load(out).save_pretrained(tmp_path / "stock", max_shard_size=size)
    ours, stock = contents(out), contents(tmp_path / "stock")
    assert all(ours[name] == stock[name] for name in stock if "-of-" not in name and name != INDEX)
    assert (INDEX in ours) == (INDEX in stock) == (size < 10**9)
    if INDEX in ours:
        index, stock_index = json.loads(ours[INDEX]), json.loads(stock[INDEX])
        assert index["metadata"] == stock_index["metadata"]
        assert index["weight_map"].keys() == stock_index["weight_map"].keys()
        found = {key: p.name for p in out.glob("*.safetensors") for key in load_file(p)}
        assert found == index["weight_map"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_shard_has_the_bytes_that_save_pretrained_gives_its_tensors(dtype, tmp_path, out):
    hf_gpt2_port.convert(CASES["mingpt"].source, out, max_shard_size=20_000, dtype=dtype)
    model, shards = hf_gpt2_port.load(out), sorted(out.glob("*.safetensors"))
    assert len(shards) > 2
    for shard in shards:
        state = {key: model.get_parameter(key) for key in load_file(shard)}
        model.save_pretrained(tmp_path / "stock", state_dict=state)
        assert shard.read_bytes() == (tmp_path / "stock" / "model.safetensors").read_bytes()


def test_only_the_last_shard_waits_for_transformers(out):
    code = f"""if True:
        import sys, hf_gpt2_port
        sys.modules["transformers"] = None
        from hf_gpt2_port.hf_folder import saving
        save = saving.save_file
        saving.save_file = lambda state, path, **rest: (save(state, path, **rest), print(path.name))
        hf_gpt2_port.convert({str(CASES["mingpt"].source)!r}, {str(out)!r}, max_shard_size=20_000)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    numbers = re.findall(r"model-(\d+)-of-(\d+)", result.stdout)
    assert len(numbers) == int(numbers[0][1]) - 1 > 1
    assert result.stderr.count("Traceback") == 1 and "ModuleNotFoundError" in result.stderr
    assert not out.exists()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 200))
def test_batches_keep_every_tensor_in_order_and_within_the_size(lengths, size):
    tensors = {str(n): LazyTensor.zeros((length,), torch.uint8) for n, length in enumerate(lengths)}
    plan = batches(tensors, size)
    assert [name for batch in plan for shard in batch for name in shard] == list(tensors)
    for batch in plan:
        held = [tensors[name].nbytes for shard in batch for name in shard]
        assert all(batch) and (sum(held) <= size or len(held) == 1)
    assert sum(lengths) > size or plan == [[list(tensors)]]


@pytest.mark.parametrize("sharing", ["blocks", "one flat buffer"])
def test_tensors_that_share_memory_are_all_saved(sharing, tmp_path, out):
    model = gpt2()
    if sharing == "blocks":
        model.transformer.h[1] = model.transformer.h[0]
    else:
        parameters = list(model.parameters())
        torch.nn.utils.vector_to_parameters(
            torch.nn.utils.parameters_to_vector(parameters), parameters
        )
    hf_gpt2_port.convert(saved(model.state_dict(), tmp_path / "w.pt"), out, n_head=4)
    assert torch.allclose(
        AutoModelForCausalLM.from_pretrained(out)(IDS).logits,
        model(IDS, use_cache=False).logits,
        atol=1e-5,
    )


@pytest.mark.parametrize("context", [2, 8, 256, 257, 1024])
def test_a_bare_pipeline_works_at_any_context(context, tmp_path, out):
    path = saved(
        book_model(vocab_size=72, context_length=context, n_layers=1).state_dict(),
        tmp_path / "w.pth",
    )
    hf_gpt2_port.convert(
        path, out, n_head=4, tokenizer=CASES["nanogpt-char"].folder / "data/shakespeare_char"
    )
    assert len(pipeline("text-generation", str(out))("A")[0]["generated_text"]) > 1


def test_conversion_json_records_the_source_and_what_was_done(out):
    case = CASES["transformer-lm"]
    hf_gpt2_port.convert(case.source, out, prompt="my secret")
    written = json.loads((out / "conversion.json").read_text())
    assert (written["format_version"], written["format"]) == (2, "transformer-lm")
    assert {file["name"]: file["sha256"] for file in written["source_files"]} == {
        name: hashlib.sha256((case.folder / name).read_bytes()).hexdigest()
        for name in ("model.pt", "params.json", "sp.model")
    }
    assert (
        "padded" in written["steps"][-1] and written["verification"]["padding_probability"] < 1e-6
    )
    assert "secret" not in json.dumps(written)


@pytest.mark.parametrize(
    ("name", "prompt", "said"),
    [
        ("nanogpt-char", "☃", "no character"),
        ("nanogpt-char", "", "empty"),
        ("mingpt", "a", "no tokenizer"),
        ("hf-flax", "a " * 99, "context"),
    ],
)
def test_an_unusable_prompt_does_not_cost_the_conversion(name, prompt, said, out):
    assert said in hf_gpt2_port.convert(CASES[name].source, out, prompt=prompt).sample


@pytest.mark.parametrize(("added", "removed"), [("h.0.attn.gate", None), (None, "ln_f.bias")])
def test_a_key_that_the_stock_model_lacks_or_misses_stops_the_conversion(
    added, removed, out, monkeypatch
):
    def altered(checkpoint, tensors):
        tensors = {name: tensor for name, tensor in tensors.items() if name != removed}
        return build_model(checkpoint, tensors | ({added: torch.ones(1)} if added else {}))

    monkeypatch.setattr("hf_gpt2_port.hf_folder.stock_model.build_model", altered)
    assert f"transformer.{added or removed}" in refusal(CASES["mingpt"].source, out)


def test_a_report_shows_the_documented_fields_and_no_others(out):
    @dataclass(frozen=True)
    class Wider(hf_gpt2_port.Report):
        secret: str = "a path"

    report = hf_gpt2_port.convert(CASES["mingpt"].source, out)
    assert Wider(**vars(report)).to_dict() == report.to_dict() == vars(report)
    written = json.loads((out / "conversion.json").read_text())
    documented = (ROOT / "docs" / "reference.md").read_text().partition("## The folder")[2]
    rows = [line.split("|")[1] for line in documented.splitlines() if line.startswith("| `")]
    assert written.keys() == set(re.findall(r"\w+", " ".join(rows)))
