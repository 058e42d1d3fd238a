import hashlib
import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

import hf_gpt2_port
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.output.pretrained import save_folder
from hf_gpt2_port.sources.reading import read_source
from tests.support.cases import CASES, TOLERANCE, edit_json
from tests.support.models import IDS, book_model, gpt2, saved


def test_save_pretrained_computes_each_tensor_once_and_holds_one_shard(tmp_path, out):
    """This leans on how transformers saves, so a change there must show here."""
    checkpoint = read_source(CASES["openai-tf"].source, SourceFiles(tmp_path), {})
    shards_written_at_load = []

    def watched(tensor):
        def load():
            shards_written_at_load.append(len(list(out.glob("*.safetensors"))))
            return tensor.load()

        return replace(tensor, load=load)

    save_folder(
        checkpoint.with_tensors({n: watched(t) for n, t in checkpoint.tensors.items()}),
        out,
        100_000,
    )
    assert len(shards_written_at_load) == len(checkpoint.tensors)
    assert (
        set(shards_written_at_load) == set(range(len(list(out.glob("*.safetensors"))))) > {0, 1, 2}
    )
    assert CASES["openai-tf"].error(AutoModelForCausalLM.from_pretrained(out)) < TOLERANCE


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
    assert (written["format_version"], written["format"]) == (1, "transformer-lm")
    assert {file["name"]: file["sha256"] for file in written["source_files"]} == {
        name: hashlib.sha256((case.folder / name).read_bytes()).hexdigest()
        for name in ("model.pt", "params.json", "sp.model")
    }
    assert (
        "padded" in written["steps"][-1] and written["verification"]["padding_probability"] < 1e-6
    )
    assert "secret" not in json.dumps(written)


def test_a_record_from_a_later_version_is_not_misread(out):
    hf_gpt2_port.convert(CASES["mingpt"].source, out)
    edit_json(out / "conversion.json", format_version=2)
    with pytest.raises(hf_gpt2_port.PortError, match="later version"):
        hf_gpt2_port.convert(CASES["mingpt"].source, out, overwrite=True)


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
