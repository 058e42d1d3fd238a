"""A repository is listed, a checkpoint is chosen, and exactly its files are fetched."""

import pytest
import torch

import hf_gpt2_port
from tests.support.cases import ADAPTERS, CASES, cases_but, contents, refusal
from tests.support.models import gpt2


def fetched(hub):
    return {p.split("/", 5)[5] for verb, p, _ in hub.requests if "/resolve/" in p and verb == "GET"}


@cases_but(*ADAPTERS)
@pytest.mark.parametrize("folder", ["", "runs/first [1]/"])
def test_a_repository_gives_what_the_folder_does(case, folder, hub):
    repo = f"account/{case.name}-{len(folder)}"
    hub.put(repo, {folder + name: data for name, data in contents(case.folder).items()})
    named = case.facts["input"].strip(".")
    address = f"hf:{repo}/{folder}{named}" if named else f"hf:{repo}"
    local, remote = (hf_gpt2_port.inspect(s, **case.options) for s in (case.source, address))
    assert (remote.model, remote.tokenizer) == (local.model, local.tokenizer)
    assert len(remote.notices) == len(local.notices) and remote.source.startswith(f"hf:{repo}/")
    case.assert_loads_from(address)


def test_only_the_latest_step_is_fetched_whatever_the_cache_holds(hub, tmp_path, monkeypatch):
    for step in (90, 100):
        gpt2(seed=step, vocab_size=401).save_pretrained(tmp_path / f"checkpoint-{step}")
    tokenizer = (CASES["hf-flax"].folder / "tokenizer.json").read_bytes()
    others = {"tokenizer.json": tokenizer, "checkpoint-100/optimizer.pt": b"large"}
    hub.put("account/steps", contents(tmp_path) | others)

    def step_of(address):
        head = hf_gpt2_port.load(address).lm_head.weight
        return next(
            n for n in (90, 100) if torch.equal(head, gpt2(seed=n, vocab_size=401).lm_head.weight)
        )

    assert step_of("hf:account/steps/checkpoint-90") == 90
    hub.requests.clear()
    assert step_of("hf:account/steps") == 100
    assert {name for name in fetched(hub) if "config" not in name} == {
        "checkpoint-100/model.safetensors"
    }
    report = hf_gpt2_port.inspect("hf:account/steps")
    assert report.tokenizer["tokens"] == 401 and "checkpoint-90" in report.notices[0]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (step_of("hf:account/steps"), step_of("hf:account/steps/checkpoint-90")) == (100, 90)


def test_what_cannot_be_chosen_is_not_downloaded(hub, out):
    hub.put("account/two", {"a/best.pt": b"1", "b/best.pt": b"2"})
    assert "a/best.pt, b/best.pt" in refusal("hf:account/two", out)
    assert "does not exist" in refusal("hf:account/two/c", out)
    hub.put("account/gguf", {"model.Q4.gguf": b"GGUF"})
    assert "model.Q4.gguf cannot be read" in refusal("hf:account/gguf", out)
    assert not fetched(hub)


def test_an_adapter_and_an_unread_tokenizer_are_seen_on_the_hub_too(hub):
    files = contents(CASES["hf-bin-2020"].folder)
    hub.put("account/tuned", files | {"lora/adapter_config.json": b"{}", "vocab.txt": b"a"})
    report = hf_gpt2_port.inspect("hf:account/tuned")
    assert "hf:account/tuned/lora/" in report.needs["--no-adapter"]
    assert "vocab.txt" in str(report.limits)


def test_a_folder_on_the_hub_can_be_verified(hub, out):
    source = CASES["scratch-fast"].source
    hf_gpt2_port.convert(source, out, n_head=4, max_shard_size="20KB", push_to_hub="account/own")
    assert hf_gpt2_port.verify(source, "hf:account/own").model["n_head"] == 4


@pytest.mark.parametrize(
    ("repo", "revision", "typed"),
    [
        ("account/pr", "refs/pr/1", "hf:account/pr@refs/pr/1"),
        ("account/pr", "refs/pr/12", "hf:account/pr@refs/pr/12/model.pt"),
        ("account/slash", "team/try", "hf:account/slash@team%2Ftry/"),
        ("account/tag", "v1.0", "hf://account/tag@v1.0"),
        ("account.ai-2/_GPT2.5_de-v1.pt", "main", "hf:account.ai-2/_GPT2.5_de-v1.pt"),
        ("account/checkpoint", "main", "hf:account/checkpoint"),
        ("account/124", "main", "hf:account/124"),
    ],
)
def test_revisions_and_names(repo, revision, typed, hub):
    hub.put(repo, {})
    hub.repos[repo].branches[revision] = contents(CASES["transformer-lm"].folder)
    CASES["transformer-lm"].assert_loads_from(typed)


@pytest.mark.parametrize("shards", ["pytorch_model-0000", "part"])
@pytest.mark.parametrize("index", ["pytorch_model.bin.index.json", "fp16.json"])
def test_an_index_brings_its_shards_whatever_their_names(index, shards, hub):
    case, repo = CASES["hf-bin-sharded"], f"account/{shards}-{index}"
    files = {n.replace("pytorch_model-0000", shards): d for n, d in contents(case.folder).items()}
    listed = files.pop("pytorch_model.bin.index.json")
    hub.put(repo, files | {index: listed.replace(b"pytorch_model-0000", shards.encode())})
    case.assert_loads_from(f"hf:{repo}/{index}")


@pytest.mark.parametrize("is_logged_in", [True, False])
def test_a_gate_is_named(is_logged_in, hub, out, monkeypatch):
    hub.put("account/gated", contents(CASES["nanogpt-2022"].folder) | {"config.json": b"{ }"})
    hub.repos["account/gated"].gated = True
    if not is_logged_in:
        monkeypatch.delenv("HF_TOKEN")
    message = refusal("hf:account/gated", out)
    assert "Accept its conditions" in message and "write" not in message


def test_a_refused_download_asks_for_read_access_and_is_not_served_from_the_cache(hub, out):
    hub.put("account/closed", contents(CASES["mingpt"].folder))
    hf_gpt2_port.inspect("hf:account/closed")
    hub.fail("account/closed", 403)
    assert "with read access" in refusal("hf:account/closed", out)
