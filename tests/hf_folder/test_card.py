import json

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import hf_gpt2_port
from tests.support.cases import CASES, ROOT, refusal
from tests.support.models import bare_state, gpt2, gpt2_sized_tokenizer, saved

SOURCE = CASES["hf-flax"].source


def test_a_card_invents_nothing(out):
    hf_gpt2_port.convert(SOURCE, out)
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["gpt2", "hf-gpt2-port"],
    }
    assert "the trainer's own code was not run" in card.text
    assert "cannot run this model as GGUF" in card.text


def test_metadata_that_is_given_stays_text(out):
    hf_gpt2_port.convert(SOURCE, out, license="mit", language="no, de", base_model="a/b")
    data = ModelCard.load(out / "README.md").data
    assert (data.license, data.language, data.base_model) == ("mit", ["no", "de"], "a/b")


def test_names_from_a_checkpoint_never_become_markup(tmp_path, out):
    state, options = bare_state("scratch-lora")
    hostile = "<img src=x onerror=alert(1)> [a](http:x) `b` *c* ![d](e)\n---\n# f ````"
    path = saved({"model": state, hostile: 1}, tmp_path / f"{hostile}.pt")
    hf_gpt2_port.convert(path, out, labels=[hostile, "_b_"], **options)
    card = ModelCard.load(out / "README.md")
    html = MarkdownIt().render(card.text)
    assert not any(tag in html for tag in ("<img", "<a ", "<em>", "<hr", "<h1>f", "<code>b"))
    assert html.count("&lt;img src=x onerror=alert(1)&gt; [a](http:x) `b` *c*") == 3
    assert card.data.pipeline_tag == "text-classification"


@pytest.mark.parametrize("path", sorted(ROOT.glob("model_cards/*.md")), ids=lambda path: path.stem)
def test_a_ready_card_is_kept_and_its_example_runs(path, out, monkeypatch, capsys):
    hf_gpt2_port.convert(SOURCE, out, card=path)
    ready, card = ModelCard.load(path), ModelCard.load(out / "README.md")
    assert card.text.strip().startswith(ready.text.strip())
    assert card.data.language == ready.data.language and card.data.license == ready.data.license
    monkeypatch.chdir(out)
    (example,) = [token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"]
    exec(example, {})
    assert capsys.readouterr().out.startswith("Hello")


def test_a_users_card_from_windows_or_from_an_earlier_run(tmp_path, out):
    (tmp_path / "mine.md").write_text(
        "---\nlicense: mit\ntags: poetry\n---\n# Mine {{ x }}\n", "utf-8-sig", newline="\r\n"
    )
    hf_gpt2_port.convert(SOURCE, tmp_path / "first", card=tmp_path / "mine.md")
    hf_gpt2_port.convert(SOURCE, out, card=tmp_path / "first" / "README.md", license="apache-2.0")
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.tags[0]) == ("apache-2.0", "poetry")
    assert card.text.count("# Mine {{ x }}") == card.text.count("## Conversion") == 1


@pytest.mark.parametrize("text", ["---\n: [\n---\n", "---\n- a list\n---\n", None])
def test_a_card_that_cannot_be_used(text, tmp_path, out):
    if text:
        (tmp_path / "card.md").write_text(text)
    assert "card.md" in refusal(SOURCE, out, card=tmp_path / "card.md")


OWN_METADATA = """\
# Norwegian, second try
language: no
version: 1.10
released: 2020-02-02
datasets: [nb-wiki,   "nn-wiki"]
widget:
  - text: |
      Det var en gang
"""


@pytest.mark.parametrize("tags", ["tags: [no, 1.10]\n", "tags:\n  - no\n  - 1.10\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_users_metadata_stays_as_it_was_written(tags, newline, tmp_path, out):
    own = f"---\nlicense: other\n{tags}{OWN_METADATA}---\nMine.\n"
    (tmp_path / "card.md").write_text(own, encoding="utf-8-sig", newline=newline)
    hf_gpt2_port.convert(SOURCE, out, card=tmp_path / "card.md", license="MIT")
    written = (out / "README.md").read_text()
    assert written.startswith(f"---\n{OWN_METADATA}license: mit\n")
    assert ModelCard(written).data.tags == ["no", "1.10", "gpt2", "hf-gpt2-port"]


@pytest.mark.parametrize("metadata", ["", "{language: de, tags: a}\n", "  tags:\n  language: de\n"])
def test_metadata_in_other_styles(metadata, tmp_path, out):
    (tmp_path / "card.md").write_text(f"---\n{metadata}---\nMine.")
    hf_gpt2_port.convert(SOURCE, out, card=tmp_path / "card.md", language="NO")
    card = ModelCard.load(out / "README.md")
    assert (card.data.language, card.data.tags[-2:]) == (["no"], ["gpt2", "hf-gpt2-port"])
    assert card.text.lstrip().startswith("Mine.")


@pytest.mark.parametrize(
    ("settings", "is_promised"),
    [
        ({}, True),
        ({"additional_special_tokens": ["<|user|>"]}, True),
        ({"add_prefix_space": True}, False),
        ({"add_bos_token": True}, False),
        ({"additional_special_tokens": ["..."]}, False),
    ],
    ids=str,
)
def test_gguf_is_promised_only_with_gpt2s_own_ids(
    settings, is_promised, tmp_path, out, monkeypatch
):
    monkeypatch.setattr("hf_gpt2_port.model.vocabulary.Vocabulary.is_gpt2", True)
    gpt2(vocab_size=50304, n_embd=8).save_pretrained(tmp_path / "in")
    for name, data in gpt2_sized_tokenizer().items():
        (tmp_path / "in" / name).write_bytes(data)
    (tmp_path / "in/tokenizer_config.json").write_text(json.dumps(settings))
    hf_gpt2_port.convert(tmp_path / "in", out)
    assert ("can turn this folder into GGUF" in (out / "README.md").read_text()) == is_promised
