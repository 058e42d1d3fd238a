"""A push sends the model that is in the folder now, and vouches only for the one we verified."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_gpt2_port
from hf_gpt2_port import PortError
from tests.support.cases import CASES, contents

SOURCE, REPO = CASES["hf-flax"].source, "account/model"


def fine_tuned(out, **saving):
    model = hf_gpt2_port.load(out)
    model.transformer.ln_f.bias.data += 1
    model.save_pretrained(out, **saving)
    return model


@pytest.mark.parametrize("shard_size", ["60KB", "1GB"])
def test_a_fine_tuned_folder_goes_without_our_claims(shard_size, hub, out):
    hf_gpt2_port.convert(SOURCE, out, max_shard_size=shard_size, push_to_hub=REPO, license="mit")
    model, tokenizer = fine_tuned(out), AutoTokenizer.from_pretrained(out)
    tokenizer.chat_template = {"default": "A", "tool_use": "B"}
    tokenizer.save_pretrained(out)
    with (out / "README.md").open("a") as card:
        card.write("Tuned on sonnets.")
    before = contents(out)

    assert "not the one that was verified" in " ".join(
        str(hf_gpt2_port.push(out, REPO, replace=True)).split()
    )
    card = hub.files(REPO)["README.md"].decode()
    assert "sonnets" in card and "license: mit" in card
    assert "verified" not in card and "hf-gpt2-port" not in card
    assert "conversion.json" not in hub.files(REPO) and contents(out) == before
    assert AutoTokenizer.from_pretrained(REPO).chat_template == tokenizer.chat_template
    again = AutoModelForCausalLM.from_pretrained(REPO)
    assert torch.equal(again.transformer.ln_f.bias, model.transformer.ln_f.bias)


def test_an_edited_card_alone_leaves_the_claims_true(hub, out):
    hf_gpt2_port.convert(SOURCE, out)
    with (out / "README.md").open("a") as card:
        card.write("Mine.")
    assert hf_gpt2_port.push(out, REPO).changed == []
    assert contents(out).items() <= hub.files(REPO).items()


@pytest.mark.parametrize("deleted", ["README.md", "conversion.json"])
def test_no_claim_survives_in_the_repository_when_a_file_was_deleted(deleted, hub, out):
    hf_gpt2_port.convert(SOURCE, out, push_to_hub=REPO)
    fine_tuned(out)
    (out / deleted).unlink()
    hf_gpt2_port.push(out, REPO, replace=True)
    assert b"verified" not in hub.files(REPO)["README.md"]


def test_claims_that_cannot_be_cut_out_stop_the_push(hub, out):
    hf_gpt2_port.convert(SOURCE, out)
    fine_tuned(out)
    card = out / "README.md"
    card.write_text(card.read_text().replace("<!-- hf-gpt2-port: end -->", ""))
    with pytest.raises(PortError, match="Delete that part"):
        hf_gpt2_port.push(out, REPO)


def test_training_that_would_stay_behind_stops_the_push(hub, out):
    hf_gpt2_port.convert(SOURCE, out)
    fine_tuned(out, max_shard_size="60KB")
    with pytest.raises(PortError, match="two sets of weights"):
        hf_gpt2_port.push(out, REPO)
    (out / "adapter_config.json").write_text("{}")
    with pytest.raises(PortError, match="merge_and_unload"):
        hf_gpt2_port.push(out, REPO)
    assert REPO not in hub.repos


def test_a_gitignore_that_excludes_the_weights_stops_the_commit(hub, out):
    hf_gpt2_port.convert(SOURCE, out)
    theirs = {".gitignore": b"*.safetensors", "pytorch_model.bin": b"theirs"}
    hub.put(REPO, theirs)
    with pytest.raises(PortError, match=r"\.gitignore .* excludes model\.safetensors"):
        hf_gpt2_port.push(out, REPO, replace=True)
    assert hub.files(REPO) == theirs


def test_replacing_removes_what_would_redirect_loading(hub, out):
    hf_gpt2_port.convert(SOURCE, out)
    stale = ("adapter_config.json", "adapter_model.bin", "additional_chat_templates/a.jinja")
    hub.put(REPO, dict.fromkeys(stale, b"{}"))
    with pytest.raises(PortError, match="replace=True"):
        hf_gpt2_port.push(out, REPO)
    hf_gpt2_port.push(out, REPO, replace=True)
    assert hub.files(REPO) == contents(out)
