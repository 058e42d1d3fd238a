import pytest

import hf_gpt2_port
from hf_gpt2_port import NetworkError
from hf_gpt2_port.operations.download import download
from hf_gpt2_port.sources import transfer
from tests.support.cases import CASES, contents
from tests.support.mirror import CUT_SHORT, FLIP, IGNORE_RANGE, STALL, XML, XML_ERROR
from tests.support.server import DROP

RELEASE, DATA = contents(CASES["openai-tf"].folder), "model.ckpt.data-00000-of-00001"


@pytest.mark.parametrize(
    ("size", "served"), [("124M", "124M"), ("117M", "124M"), ("345M", "355M"), ("1558M", "1558M")]
)
def test_a_complete_folder_needs_no_network(size, served, mirror, tmp_path):
    download(size, tmp_path)
    assert contents(tmp_path / size) == RELEASE
    assert {path for _, path, _ in mirror.requests} == {f"/{served}/{name}" for name in RELEASE}
    mirror.requests.clear()
    download(size, tmp_path)
    assert not mirror.requests


@pytest.mark.parametrize(
    "faults",
    [[DROP], [CUT_SHORT] * 7, [CUT_SHORT, IGNORE_RANGE], [500, 503, 429], [STALL], [FLIP], [XML]],
    ids=str,
)
def test_it_survives(faults, mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "TIMEOUT_SECONDS", 0.5)
    for fault in faults:
        mirror.fail(DATA, fault)
    download("124M", tmp_path)
    assert contents(tmp_path / "124M") == RELEASE and not mirror.faults


def test_a_connection_that_always_drops_still_gets_further(mirror, tmp_path):
    mirror.fail(DATA, CUT_SHORT, times=8)
    download("124M", tmp_path)
    starts = [int(asked[6:].partition("-")[0]) for *_, asked in mirror.requests if asked]
    assert len(starts) == len(set(starts)) == 8
    assert contents(tmp_path / "124M") == RELEASE


def test_a_later_run_resumes(mirror, tmp_path):
    mirror.fail(DATA, CUT_SHORT)
    mirror.fail(DATA, 503, times=len(transfer.PAUSES))
    with pytest.raises(NetworkError, match="503"):
        download("124M", tmp_path)
    assert not (tmp_path / "124M" / DATA).exists()
    download("124M", tmp_path)
    assert mirror.requests[-1][2].startswith(f"bytes={len(RELEASE[DATA]) // 3}-")
    assert contents(tmp_path / "124M") == RELEASE


@pytest.mark.parametrize("name", RELEASE)
@pytest.mark.parametrize("suffix", ["", ".part"])
def test_a_corrupt_file_on_disk_is_fetched_again(name, suffix, mirror, tmp_path):
    download("124M", tmp_path)
    whole = RELEASE[name]
    for damaged in (b"", whole[: len(whole) // 4], XML_ERROR, bytes(len(whole))):
        (tmp_path / "124M" / name).unlink()
        (tmp_path / "124M" / f"{name}{suffix}").write_bytes(damaged)
        download("124M", tmp_path)
        assert contents(tmp_path / "124M") == RELEASE


@pytest.mark.parametrize("name", RELEASE)
@pytest.mark.parametrize(("fault", "said"), [(404, "404"), (XML, "XML page")])
def test_an_error_is_reported_and_never_saved(name, fault, said, mirror, tmp_path):
    mirror.fail(f"/{name}$", fault, times=9)
    with pytest.raises(NetworkError, match=f"{name}.*{said}"):
        download("124M", tmp_path)
    assert contents(tmp_path / "124M").items() < RELEASE.items()


def test_an_unreachable_server_points_to_the_hub_and_keeps_its_password(mirror, tmp_path):
    mirror.fail("", DROP, times=9)
    with pytest.raises(
        NetworkError, match=r"cannot be reached.*hf:openai-community/gpt2-medium"
    ) as caught:
        download("355M", tmp_path, base_url=mirror.url.replace("//", "//me:password@"))
    assert "password" not in str(caught.value)


def test_an_unknown_size_or_a_bad_url(tmp_path):
    with pytest.raises(ValueError, match="124M, 355M"):
        download("7B", tmp_path)
    with pytest.raises(ValueError, match="base_url="):
        download("124M", tmp_path, base_url="mirror.example")


def test_convert_downloads_in_the_same_step(mirror, out, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hf_gpt2_port.convert("openai:124M", out)
    CASES["openai-tf"].assert_loads_from(out)
    assert contents(tmp_path / "cache/hf-gpt2-port/openai/124M") == RELEASE
