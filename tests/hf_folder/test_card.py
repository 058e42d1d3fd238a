import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import hf_gpt2_port
from tests.support.cases import CASES, ROOT, refusal
from tests.support.models import bare_state, saved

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
