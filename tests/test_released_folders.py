"""A folder that a release wrote stays usable. tests/released has one for each format version."""

import shutil

import pytest

import hf_gpt2_port
from hf_gpt2_port import record
from tests.support.cases import CASES, ROOT, edit_json, refusal

CASE = CASES["mingpt"]


@pytest.fixture(params=range(1, record.VERSION + 1))
def stored(request, out):
    return shutil.copytree(ROOT / "tests" / "released" / f"format-{request.param}", out)


def test_it_loads_and_verifies(stored):
    CASE.assert_loads_from(stored)
    assert hf_gpt2_port.verify(CASE.source, stored).verification["log_prob_error"] < 1e-4


def test_all_of_it_would_be_pushed(stored):
    upload = hf_gpt2_port.push(stored, "me/model", dry_run=True)
    assert set(upload.files) == {path.name for path in stored.iterdir()}


def test_it_can_be_overwritten(stored):
    written = hf_gpt2_port.convert(CASE.source, stored, overwrite=True).files
    assert set(written) == {path.name for path in stored.iterdir()}


def test_one_from_a_later_release_is_left_alone(stored):
    edit_json(stored / record.NAME, format_version=record.VERSION + 1)
    assert "later version" in refusal(CASE.source, stored, overwrite=True)
