"""A converted character model in the programs that need an end token."""

import json
import math

import pytest
import torch
from transformers import AutoTokenizer

import hf_gpt2_port
from tests.downstream.programs import run
from tests.support.cases import CASES, ROOT

PYTHON = ROOT / ".venv-tools/bin/python"
SOURCE = CASES["nanogpt-char"].source
TEXT = "To be, or not"
IN_TRL = """
import json, sys, datasets, trl
folder, output, text = sys.argv[1:]
settings = trl.SFTConfig(
    output, max_steps=300, learning_rate=1e-2, use_cpu=True, report_to=[], save_strategy="no"
)
texts = datasets.Dataset.from_dict({"text": [text, "My lord"] * 4})
trainer = trl.SFTTrainer(folder, settings, train_dataset=texts)
trainer.train()
prompt = trainer.processing_class(text[:3], return_tensors="pt")
print(json.dumps(trainer.model.eval().generate(**prompt, max_new_tokens=20)[0].tolist()))
"""
IN_CTRANSLATE2 = """
import json, sys, ctranslate2
folder, output, text = sys.argv[1:]
ctranslate2.converters.TransformersConverter(folder).convert(output)
print(json.dumps(ctranslate2.Generator(output).score_batch([list(text)])[0].log_probs))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("characters") / "out"
    hf_gpt2_port.convert(SOURCE, folder, end_token=True)
    return folder


def last_line(*command):
    return json.loads(run(PYTHON, *command).splitlines()[-1])


def log_probs(folder):
    """Those of TEXT after its first character, in the model without the new tokens."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"])
    with torch.no_grad():
        every = hf_gpt2_port.load(SOURCE)(ids[None]).logits[0].log_softmax(-1)
    return every[:-1].gather(1, ids[1:, None]).flatten().tolist()


def test_trl_teaches_it_to_stop(folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    written = tokenizer.decode(last_line("-c", IN_TRL, folder, tmp_path, TEXT))
    assert written == TEXT + tokenizer.eos_token


def test_lm_evaluation_harness_finds_the_same_likelihood(folder, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"start": TEXT[:1], "rest": TEXT[1:]}))
    task = {
        "task": "lines",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "data.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "loglikelihood",
        "doc_to_text": "start",
        "doc_to_target": "rest",
        "metric_list": [{"metric": "perplexity"}],
    }
    (tmp_path / "lines.yaml").write_text(json.dumps(task))
    model = ["--model_args", f"pretrained={folder}", "--device", "cpu"]
    places = ["--include_path", tmp_path, "--output_path", tmp_path / "results"]
    run(PYTHON, "-m", "lm_eval", "--tasks", "lines", *model, *places)
    (results,) = (tmp_path / "results").rglob("results_*.json")
    found = json.loads(results.read_text())["results"]["lines"]["perplexity,none"]
    assert math.log(found) == pytest.approx(-sum(log_probs(folder)), abs=1e-3)


def test_ctranslate2_finds_it_too(folder, tmp_path):
    found = last_line("-c", IN_CTRANSLATE2, folder, tmp_path / "model", TEXT)
    assert found == pytest.approx(log_probs(folder), abs=5e-3)  # it has the tanh GELU
