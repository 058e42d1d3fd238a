"""Real weights from the Hub, in programs that need an environment of their own."""

import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_gpt2_port
from tests.downstream.programs import run
from tests.support.cases import CASES, ROOT

SECOND = ROOT / ".venv-downstream"
PROMPT, NEW_TOKENS = "Every effort moves you", 30
IN_TRANSFORMERS_4 = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57.")
folder, text, result = sys.argv[1:]
inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits
transformers.pipeline("text-generation", folder)("To")
torch.save([inputs["input_ids"], logits], result)
"""


def hub_tensors(repo):
    tensors = load_file(hf_hub_download(repo, "model.safetensors"))
    return {
        k.removeprefix("transformer."): t
        for k, t in tensors.items()
        if not k.endswith(".attn.bias")
    }


def assert_has_tensors(folder, wanted):
    found = {
        k.removeprefix("transformer."): t
        for k, t in load_file(folder / "model.safetensors").items()
    }
    assert found.keys() == wanted.keys()
    assert all(
        torch.equal(found[k].view(torch.int32), t.view(torch.int32)) for k, t in wanted.items()
    )


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """GPT-2 by way of OpenAI's format."""
    folder = tmp_path_factory.mktemp("gpt2")
    hf_gpt2_port.export("hf:openai-community/gpt2", folder / "tf", to="openai-tf")
    hf_gpt2_port.convert(folder / "tf", folder / "out")
    return folder / "out"


def test_gpt2_has_the_hubs_tensors_and_copies(gpt2):
    assert_has_tensors(gpt2, hub_tensors("openai-community/gpt2"))
    assert hf_gpt2_port.verify("hf:openai-community/gpt2", gpt2).verification["copy_loss"] < 1
    assert "can turn this folder into GGUF" in (gpt2 / "README.md").read_text()


def test_distilgpt2_as_nanogpt_saves_it_converts_back_and_shows_its_heads(tmp_path):
    wanted = hub_tensors("distilbert/distilgpt2")
    state = {
        f"_orig_mod.transformer.{k}": t.T.contiguous() if k.startswith("h.") and t.ndim == 2 else t
        for k, t in wanted.items()
    }
    state["_orig_mod.lm_head.weight"] = wanted["wte.weight"]
    arguments = {"n_layer": 6, "n_head": 12, "n_embd": 768, "block_size": 1024, "bias": True}
    torch.save({"model": state, "model_args": arguments, "iter_num": 0}, tmp_path / "ckpt.pt")
    hf_gpt2_port.convert(tmp_path / "ckpt.pt", tmp_path / "out")
    assert_has_tensors(tmp_path / "out", wanted)
    torch.save(state, tmp_path / "bare.pt")
    assert hf_gpt2_port.inspect(tmp_path / "bare.pt", format="nanogpt").model["n_head"] == 12


@pytest.mark.parametrize(
    "name",
    [
        "transformer-lm",
        "transformer-lm-projected",
        "nanogpt-char",
        "hf-bin-sharded",
        "megatron-v2",
        None,
    ],
)
def test_transformers_4_gives_the_same_ids_and_logits(name, gpt2, tmp_path):
    folder, text = tmp_path / "out" if name else gpt2, "To be,\n or not"
    if name:
        hf_gpt2_port.convert(CASES[name].source, folder)
    run(SECOND / "bin/python", "-c", IN_TRANSFORMERS_4, folder, text, tmp_path / "result.pt")
    ids, logits = torch.load(tmp_path / "result.pt")
    assert ids[0].tolist() == AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    assert torch.allclose(
        logits, AutoModelForCausalLM.from_pretrained(folder)(ids).logits, atol=5e-5
    )


def test_llama_cpp_writes_the_same_greedy_text(gpt2, tmp_path):
    program = shutil.which("llama-completion")
    assert program, "Install llama.cpp, for instance from conda-forge, and put it on the PATH."
    gguf = tmp_path / "model.gguf"
    run(
        SECOND / "bin/python",
        SECOND / "llama.cpp/convert_hf_to_gguf.py",
        gpt2,
        "--outtype",
        "f32",
        "--outfile",
        gguf,
    )
    theirs = run(program, "-m", gguf, "-p", PROMPT, "-n", NEW_TOKENS, "--temp", 0, "-no-cnv")
    tokenizer = AutoTokenizer.from_pretrained(gpt2)
    ids = AutoModelForCausalLM.from_pretrained(gpt2).generate(
        **tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=NEW_TOKENS
    )
    assert theirs.strip() == tokenizer.decode(ids[0]).strip()
