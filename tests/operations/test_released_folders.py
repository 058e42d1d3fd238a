"""A folder that a release wrote stays usable. tests/released has one for each format version."""

import os
import shutil

import pytest

import hf_gpt2_port
from hf_gpt2_port.plumbing import conversion_json
from tests.support.cases import CASES, ROOT, edit_json, refusal

CASE = CASES["mingpt"]


@pytest.fixture(params=range(1, conversion_json.VERSION + 1))
def stored(request, out):
    shutil.copytree(ROOT / "tests" / "released" / f"format-{request.param}", out)
    for path in out.iterdir():  # git does not keep the order in which they were written
        os.utime(path, (1e9, 1e9 + (path.name == conversion_json.NAME)))
    return out


def test_it_loads_and_verifies(stored):
    CASE.assert_loads_from(stored)
    assert hf_gpt2_port.verify(CASE.source, stored).verification["log_prob_error"] < 1e-4


def test_all_of_it_would_be_pushed(stored):
    upload = hf_gpt2_port.push(stored, "me/model", dry_run=True)
    assert set(upload.files) == {path.name for path in stored.iterdir()}


def test_it_can_be_overwritten(stored):
    written = hf_gpt2_port.convert(CASE.source, stored, overwrite=True).files
    assert set(written) == {path.name for path in stored.iterdir()}


def test_once_changed_it_is_neither_replaced_nor_vouched_for(stored):
    edit_json(stored / "config.json", resid_pdrop=0.3)
    assert "changed since this tool wrote them: config.json." in refusal(
        CASE.source, stored, overwrite=True
    )
    upload = hf_gpt2_port.push(stored, "me/model", dry_run=True)
    assert upload.changed == ["config.json"] and conversion_json.NAME not in upload.files


def test_one_from_a_later_release_is_left_alone(stored):
    edit_json(stored / conversion_json.NAME, format_version=conversion_json.VERSION + 1)
    assert "later version" in refusal(CASE.source, stored, overwrite=True)
