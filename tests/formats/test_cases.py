"""Every format, against the logits and token ids of the trainer's own code."""

import json

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GPT2Model,
    pipeline,
)

import hf_gpt2_port
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.formats.registry import all_formats, format_names
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.sources.detection import claimants
from hf_gpt2_port.sources.locating import locate
from tests.support.cases import (
    ADAPTERS,
    CASES,
    ROOT,
    TOLERANCE,
    cases_but,
    contents,
    for_cases,
    refusal,
)


@for_cases()
def test_converted_folder_computes_what_the_trainer_does(case, out, monkeypatch):
    before = contents(case.folder)
    report = hf_gpt2_port.convert(case.source, out, **case.options)
    is_lm = case.facts["task"] == "lm"
    auto = AutoModelForCausalLM if is_lm else AutoModelForSequenceClassification
    model, loading = auto.from_pretrained(out, dtype=torch.float32, output_loading_info=True)

    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert not GPT2Model.from_pretrained(out, output_loading_info=True)[1]["missing_keys"]
    assert case.error(model) < TOLERANCE
    assert model.config.activation_function == case.facts["activation"]
    assert model.config.n_ctx == model.config.n_positions
    assert model.config.vocab_size == case.facts.get("padded_to", case.facts["vocab_size"])
    assert sorted(contents(out)) == report.files
    assert contents(case.folder) == before
    assert not any(
        bytes(ROOT) in data or bytes(out.parent) in data for data in contents(out).values()
    )

    if report.tokenizer:
        tokenizer = AutoTokenizer.from_pretrained(out)
        assert len(tokenizer) == model.config.vocab_size
        assert tokenizer.model_max_length == model.config.n_positions
        assert (
            pipeline("text-generation", str(out))("To")[0]["generated_text"]
            .strip()
            .startswith("To")
        )
    else:
        with pytest.raises(ValueError, match="tokenizer"):
            AutoTokenizer.from_pretrained(out)
    for sample in case.facts["texts"]:
        assert tokenizer(sample["text"], verbose=False)["input_ids"] == sample["ids"]

    monkeypatch.chdir(out)
    exec((out / "README.md").read_text().split("````")[1].removeprefix("python"), {})
    assert (
        hf_gpt2_port.verify(case.source, out, adapter=case.options.get("adapter")).verification[
            "log_prob_error"
        ]
        < 2e-3
    )


@for_cases()
def test_a_converted_folder_is_a_source_that_converts_to_itself(case, tmp_path):
    hf_gpt2_port.convert(case.source, tmp_path / "first", **case.options)
    hf_gpt2_port.convert(tmp_path / "first", tmp_path / "second")
    first, second = contents(tmp_path / "first"), contents(tmp_path / "second")
    assert first.keys() == second.keys()
    assert first["model.safetensors"] == second["model.safetensors"]
    for name in first.keys() & {"config.json", "generation_config.json"}:
        assert json.loads(first[name]) == json.loads(second[name])


@cases_but(*ADAPTERS)
def test_exactly_one_format_claims_it(case, tmp_path):
    files = SourceFiles(tmp_path)
    path = locate(case.source, files, {}).path
    assert len(claimants(Source(path, open_weights(path, files), files, {}))) == 1


@for_cases(*(name for name, case in CASES.items() if case.options.keys() - {"adapter"}))
def test_what_is_not_recorded_is_asked_for(case, out):
    flags = {f"--{name.replace('_', '-')}" for name in case.options}
    assert hf_gpt2_port.inspect(case.source).needs.keys() == flags
    for left_out in case.options:
        others = {name: value for name, value in case.options.items() if name != left_out}
        assert f"--{left_out.replace('_', '-')}" in refusal(case.source, out, **others)


def test_every_format_has_a_case_and_is_named_in_the_help():
    read = {hf_gpt2_port.inspect(case.source, **case.options).format for case in CASES.values()}
    assert read == {format.name for format in all_formats()} == set(format_names())
    assert [f.name for f in all_formats() if f.export] == format_names(for_export=True)
