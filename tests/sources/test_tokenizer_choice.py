"""Every tokenizer near the weights is used or named, and the output behaves as the source does."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import hf_gpt2_port
from tests.support.cases import CASES, contents, edit_json, refusal
from tests.support.models import book_model, gpt2, needs_recent_libraries, saved

BYTE_LEVEL, SENTENCE_PIECE = CASES["hf-flax"].folder, CASES["transformer-lm-2019"].folder
TEXTS = ["To be<|endoftext|> or", " not , to <user> be", ""]


def book_file(folder, rows):
    saved(book_model(vocab_size=rows, emb_dim=4, n_heads=2).state_dict(), folder / "model.pth")


def hf_folder(folder, rows, **config):
    gpt2(vocab_size=rows, n_embd=4, n_head=2, **config).save_pretrained(folder)


def copy_tokenizer(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(BYTE_LEVEL / name, folder)


for_formats = pytest.mark.parametrize("write", [book_file, hf_folder])
for_places = pytest.mark.parametrize("place", ["run/last", "run", "run/tokenizer"])


@for_formats
@for_places
@pytest.mark.parametrize("kind", ["tokenizer.json", "vocab.json and merges.txt", "mine.model"])
def test_a_tokenizer_nearby_is_used(write, place, kind, tmp_path):
    write(tmp_path / "run" / "last", 401)
    copy_tokenizer(
        tmp_path / place, *(n for n in kind.split(" and ") if "." in n and n != "mine.model")
    )
    if kind == "mine.model":
        shutil.copy(SENTENCE_PIECE / "sp.model", tmp_path / place / kind)
    report = hf_gpt2_port.inspect(tmp_path / "run", n_head=2)
    assert report.tokenizer["origin"] == kind and "not read" not in str(report.limits)


@for_formats
@for_places
@pytest.mark.parametrize("name", ["vocab.txt", "de.tiktoken", "spiece.model", "my-vocab.json"])
def test_gpt2s_is_never_assumed_over_one_that_is_not_read(write, place, name, tmp_path):
    write(tmp_path / "run" / "last", 50257)
    assert "GPT-2's tokenizer" in str(hf_gpt2_port.inspect(tmp_path / "run", n_head=2).assumptions)
    (tmp_path / place).mkdir(exist_ok=True)
    (tmp_path / place / name).write_text("some tokens")
    report = hf_gpt2_port.inspect(tmp_path / "run", n_head=2)
    assert "tokenizer" not in str(report.assumptions) and f"not read: {name}" in str(report.limits)


@for_formats
def test_a_stray_that_is_far_too_small_is_refused_unless_it_is_named(write, tmp_path, out):
    write(tmp_path / "in", 50257)
    copy_tokenizer(tmp_path / "in", "tokenizer.json")
    message = refusal(tmp_path / "in", out, n_head=2)
    assert all(part in message for part in ("401 tokens", "50,257 rows", "--no-tokenizer"))
    assert hf_gpt2_port.inspect(tmp_path / "in", n_head=2, tokenizer=tmp_path / "in").tokenizer
    assert hf_gpt2_port.convert(tmp_path / "in", out, n_head=2, tokenizer=False).tokenizer is None
    assert "tokenizer.json" not in contents(out)
    hf_gpt2_port.verify(tmp_path / "in", out)


def test_a_live_model_brings_the_tokenizer_of_where_it_was_loaded_from(hub, tmp_path):
    hf_folder(tmp_path / "in", 401)
    copy_tokenizer(tmp_path / "in", "tokenizer.json")
    hub.put("account/loaded", contents(tmp_path / "in"))
    for name in (tmp_path / "in", "account/loaded"):
        model = AutoModelForCausalLM.from_pretrained(name)
        assert hf_gpt2_port.inspect(model).tokenizer["tokens"] == 401

    model = gpt2(vocab_size=50257, n_embd=4)
    model.config.name_or_path = "runs/gone"
    hub.requests.clear()
    report = hf_gpt2_port.inspect(model)
    assert "runs/gone" in str(report.notices) and not report.assumptions and not hub.requests


@pytest.mark.parametrize("names", [[], ["<s>"], ["<s>", "</s>", "<pad>"]])
def test_trained_rows_past_the_tokenizer_stay_in_use(names, tmp_path, out):
    ids = {"bos_token_id": 401, "eos_token_id": 402, "pad_token_id": 403}
    hf_folder(tmp_path / "in", 404, **ids)
    hf_gpt2_port.convert(tmp_path / "in", out, tokenizer=BYTE_LEVEL, extra_tokens=names)
    hf_gpt2_port.verify(tmp_path / "in", out, tokenizer=BYTE_LEVEL)
    hf_gpt2_port.convert(out, tmp_path / "again")
    for folder in (out, tmp_path / "again"):
        model, tokenizer = (
            k.from_pretrained(folder) for k in (AutoModelForCausalLM, AutoTokenizer)
        )
        for holder in (model.config, model.generation_config, tokenizer):
            assert {key: getattr(holder, key) for key in ids} == ids
        assert not model.generation_config.suppress_tokens and len(tokenizer) == 404
        assert tokenizer("".join(names))["input_ids"] == [401, 402, 403][: len(names)]


@pytest.mark.parametrize(
    ("rows", "names", "suppressed"),
    [(404, [], []), (448, [], range(401, 448)), (448, ["<a>", "<b>"], range(403, 448))],
)
def test_only_a_trainers_rounding_up_is_suppressed(rows, names, suppressed, tmp_path, out):
    book_file(tmp_path / "in", rows)
    options = {"n_head": 2, "tokenizer": BYTE_LEVEL, "extra_tokens": names}
    report = hf_gpt2_port.convert(tmp_path / "in", out, **options)
    assert (GenerationConfig.from_pretrained(out).suppress_tokens or []) == list(suppressed)
    assert ("--extra-tokens names them" in str(report.limits)) == (not suppressed)


@pytest.mark.parametrize(
    ("tokenizer", "size"),
    [(SENTENCE_PIECE, 400), (CASES["nanogpt-char"].folder / "data/shakespeare_char", 72)],
)
def test_extra_tokens_continue_any_kind_of_tokenizer(tokenizer, size, tmp_path, out):
    hf_folder(tmp_path / "in", size + 3, eos_token_id=size + 2)
    options = {"tokenizer": tokenizer, "extra_tokens": ["<a>", "<a>b"]}
    hf_gpt2_port.convert(tmp_path / "in", out, **options)
    hf_gpt2_port.verify(tmp_path / "in", out, tokenizer=tokenizer)
    written = AutoTokenizer.from_pretrained(out)
    assert (written("<a>b<a>")["input_ids"], written.eos_token_id) == ([size + 1, size], size + 2)


@pytest.mark.parametrize(
    ("names", "tokenizer", "said"),
    [
        (["<a>", "<b>", "<c>"], BYTE_LEVEL, "2 rows past"),
        (["<a>", "<a>"], BYTE_LEVEL, "second id"),
        (["<|endoftext|>"], BYTE_LEVEL, "second id"),
        (["<a>"], None, "has none"),
        ([""], BYTE_LEVEL, "not empty"),
    ],
)
def test_extra_tokens_that_do_not_fit(names, tokenizer, said, tmp_path, out):
    hf_folder(tmp_path / "in", 403)
    assert said in refusal(tmp_path / "in", out, tokenizer=tokenizer, extra_tokens=names)


@pytest.mark.parametrize("files", [("tokenizer.json",), ("vocab.json", "merges.txt")], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {"add_eos_token": True},
        {"add_bos_token": True, "add_eos_token": True, "add_prefix_space": True},
        {"split_special_tokens": True},
        {"chat_template": [{"name": "default", "template": "A"}, {"name": "x", "template": "B"}]},
        {"user_token": "<user>", "max_len": 9, "padding_side": "left"},
        {"extra_special_tokens": {"user_token": "<user>"}},
        {"pad_token": {"__type": "AddedToken", "content": "<user>", "lstrip": True}},
        {"model_input_names": ["input_ids", "token_type_ids"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
@needs_recent_libraries
def test_the_tokenizer_behaves_as_the_sources_does(files, settings, tmp_path, out):
    hf_folder(tmp_path / "in", 402)
    copy_tokenizer(tmp_path / "in", *files)
    config = {"tokenizer_class": "GPT2Tokenizer", "name_or_path": "/home/private"} | settings
    (tmp_path / "in" / "tokenizer_config.json").write_text(json.dumps(config))
    hf_gpt2_port.convert(tmp_path / "in", out)

    def behaviour(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        encoded = [dict(tokenizer(text, *pair)) for text in TEXTS for pair in ([], ["a pair"])]
        special = {role: str(token) for role, token in tokenizer.special_tokens_map.items()}
        limit = min(tokenizer.model_max_length, 16)
        return encoded, special, tokenizer.chat_template, tokenizer.padding_side, limit

    assert behaviour(out) == behaviour(tmp_path / "in")
    assert b"private" not in contents(out)["tokenizer_config.json"]


def test_chat_templates_in_their_own_files_carry_over(tmp_path, out):
    hf_folder(tmp_path / "in", 401)
    tokenizer = AutoTokenizer.from_pretrained(BYTE_LEVEL)
    tokenizer.chat_template = {"default": "A", "tool_use": "B"}
    tokenizer.save_pretrained(tmp_path / "in")
    hf_gpt2_port.convert(tmp_path / "in", out)
    assert AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template


def test_another_classs_vocabulary_is_not_read_by_gpt2s_rules(tmp_path, out):
    source = CASES["hf-tf-h5"].copy(tmp_path / "in")
    edit_json(source / "tokenizer_config.json", tokenizer_class="RobertaTokenizer")
    assert "RobertaTokenizer" in refusal(source, out)


@pytest.mark.parametrize("place", ["generation_config.json", "config.json", "the module"])
def test_the_model_generates_as_the_source_does(place, tmp_path, out):
    settings = {"temperature": 2, "repetition_penalty": 2, "max_length": 14, "min_length": 5}
    settings |= {"bad_words_ids": [[5]], "suppress_tokens": [7], "eos_token_id": 3}
    hf_folder(tmp_path / "in", 401)
    copy_tokenizer(tmp_path / "in", "tokenizer.json")
    if place == "config.json":
        (tmp_path / "in" / "generation_config.json").unlink()
    if place != "the module":
        edit_json(tmp_path / "in" / place, **settings)
    source = AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    if place == "the module":
        source.generation_config.update(**settings)
    hf_gpt2_port.convert(source if place == "the module" else tmp_path / "in", out, prompt="To")
    output = AutoModelForCausalLM.from_pretrained(out)
    assert {key: getattr(output.generation_config, key) for key in settings} == settings

    source.generation_config.update(temperature=2.0, repetition_penalty=2.0)

    def texts(model):
        torch.manual_seed(0)
        return model.generate(torch.tensor([[1, 2]]), do_sample=True).tolist()

    assert texts(output) == texts(source)


def test_generation_settings_that_transformers_rejects(tmp_path, out):
    hf_folder(tmp_path / "in", 401)
    edit_json(tmp_path / "in" / "generation_config.json", max_new_tokens=-1)
    assert "max_new_tokens" in refusal(tmp_path / "in", out)
