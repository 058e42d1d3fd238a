"""The real huggingface_hub client, against a Hub on loopback."""

import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_gpt2_port
from hf_gpt2_port import PortError
from hf_gpt2_port.plumbing.spelling import keeping_flags
from tests.support.cases import CASES, TOLERANCE, contents, edit_json, refusal
from tests.support.models import needs_recent_libraries
from tests.support.server import DROP

CASE, REPO = CASES["hf-flax"], "account/model"
STEPS = [
    "whoami",
    "api/models/account/model$",
    "repos/create",
    "validate-yaml",
    "preupload",
    "objects/batch",
    "large/",
    "commit/",
]
RETRIED = ("preupload", "objects/batch", "large/")  # the steps that carry the files


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "out"
    hf_gpt2_port.convert(CASE.source, out, max_shard_size="60KB")
    return out


def uploaded(hub, branch="main"):
    return {
        name: data for name, data in hub.files(REPO, branch).items() if name != ".gitattributes"
    }


def test_one_private_commit_that_loads_back(hub, converted, out, capfd):
    shutil.copytree(converted, out)
    for stray in (".env", "notes.txt", "optimizer.pt"):
        (out / stray).write_text("private")
    result = hf_gpt2_port.push(out, REPO)
    assert capfd.readouterr() == ("", "")
    assert uploaded(hub) == contents(converted) and len(hub.large_files) > 1
    assert (hub.repos[REPO].private, hub.repos[REPO].commits) == (True, 1)
    assert "notes.txt" in result.left_out and "private" in str(result)
    assert CASE.error(AutoModelForCausalLM.from_pretrained(REPO)) < TOLERANCE
    sample = CASE.facts["texts"][0]
    assert AutoTokenizer.from_pretrained(REPO)(sample["text"])["input_ids"] == sample["ids"]


def test_a_dry_run_needs_no_network_or_token(hub, converted, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert (
        hf_gpt2_port.push(converted, REPO, dry_run=True).files.keys() == contents(converted).keys()
    )
    assert not hub.requests


def test_a_record_cannot_send_other_files(hub, converted, out, tmp_path):
    shutil.copytree(converted, out)
    (tmp_path / "secret").write_text("private")
    (out / ".env").write_text("private")
    edit_json(out / "conversion.json", files=[*contents(converted), "../secret", ".env"])
    assert hf_gpt2_port.push(out, REPO, dry_run=True).files.keys() == contents(converted).keys()


def test_a_folder_of_another_tool_sends_only_what_transformers_reads(hub, out):
    hf_gpt2_port.load(CASE.source).save_pretrained(out)
    (out / "training_args.bin").write_text("private")
    hf_gpt2_port.push(out, REPO, public=True)
    assert uploaded(hub).keys() == {"config.json", "generation_config.json", "model.safetensors"}
    assert not hub.repos[REPO].private


def test_replacing_needs_its_own_flag_and_removes_stale_shards(hub, converted, out):
    hf_gpt2_port.push(converted, REPO)
    hub.files(REPO)["LICENSE"] = b"theirs"
    assert "--replace" in refusal(CASES["mingpt"].source, out, push_to_hub=REPO, overwrite=True)
    hf_gpt2_port.convert(CASES["mingpt"].source, out, push_to_hub=REPO, replace=True)
    assert uploaded(hub) == contents(out) | {"LICENSE": b"theirs"}
    assert hub.repos[REPO].commits == 2


@pytest.mark.parametrize(
    ("options", "branch"), [({"revision": "v2"}, "v2"), ({"create_pr": True}, "refs/pr/1")]
)
def test_a_branch_or_a_pull_request_leaves_main_alone(options, branch, hub, converted):
    result = hf_gpt2_port.push(converted, REPO, **options)
    assert uploaded(hub, branch) == contents(converted) and not uploaded(hub)
    assert ("discussions/1" in result.url) == ("create_pr" in options)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("fault", [401, 403, 429, 500, 503, DROP])
@pytest.mark.parametrize("times", [1, 50])
@needs_recent_libraries
def test_trouble_is_retried_or_ends_in_a_clear_message(step, fault, times, hub, converted, capfd):
    hub.fail(step, fault, times)
    if step in RETRIED and fault not in (401, 403) and times == 1:
        hf_gpt2_port.push(converted, REPO)
        assert uploaded(hub) == contents(converted)
    else:
        with pytest.raises(hf_gpt2_port.NetworkError) as caught:
            hf_gpt2_port.push(converted, REPO)
        assert ("connection" if fault == DROP else str(fault)) in str(caught.value)
        assert hub.token not in str(caught.value) and "\n" not in str(caught.value)
        assert REPO not in hub.repos or not uploaded(hub)
    assert capfd.readouterr() == ("", "")


def test_credentials_are_checked_before_the_slow_work(hub, out, monkeypatch):
    assert "neither your account" in refusal("never read", out, push_to_hub="other/model")
    assert "USER/REPO" in refusal("never read", out, push_to_hub="model")
    hub.role = "read"
    assert "read-only" in refusal("never read", out, push_to_hub=REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "401" in refusal("never read", out, push_to_hub=REPO)
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refusal("never read", out, push_to_hub=REPO)


def test_a_failed_upload_keeps_the_folder_and_gives_the_command(hub, out):
    hub.fail("commit/", 500, times=50)
    with keeping_flags(), pytest.raises(PortError, match=f"port push {out} {REPO} --public$"):
        hf_gpt2_port.convert(CASE.source, out, push_to_hub=REPO, public=True)
    hub.faults.clear()
    hf_gpt2_port.push(out, REPO, public=True)
    assert uploaded(hub) == contents(out)
    assert not any(
        word.encode() in data
        for data in contents(out).values()
        for word in (hub.token, f"{hub.user}/", str(out))
    )
