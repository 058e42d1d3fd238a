import json
import math
import shlex
import subprocess
import sys

import pytest

import hf_gpt2_port
from hf_gpt2_port.cli import main
from tests.support.cases import CASES, ROOT, contents, edit_json
from tests.support.models import saved

SOURCE = CASES["transformer-lm"].source


def python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT
    )


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        return main(list(map(str, arguments))), *capfd.readouterr()

    return run


def test_the_script_converts_and_says_what_it_did(out):
    result = python(
        "-O",
        "conversion_scripts/convert_gpt2_state.py",
        "-i",
        SOURCE,
        "-o",
        out,
        "--prompt",
        "To be",
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert all(
        word in result.stdout
        for word in ("Found", "Did", "Dropped", "Measured", "Sample     To be", "pipeline(")
    )
    CASES["transformer-lm"].assert_loads_from(out)


@pytest.mark.parametrize(
    ("script", "command"),
    [
        ("convert_gpt2_state", "convert"),
        ("download_gpt2", "download"),
        ("export_gpt2_state", "export"),
        ("push_to_hub", "push"),
    ],
)
def test_each_scripts_help_imports_nothing_heavy(script, command):
    result = python("-X", "importtime", f"conversion_scripts/{script}.py", "--help")
    assert result.stdout.startswith(f"usage: gpt2-port {command}")
    assert not any(name in result.stderr for name in ("torch", "transformers", "numpy"))


def test_inspecting_and_refusing_import_neither_transformers_nor_tensorflow(out):
    code = f"""
import sys
from hf_gpt2_port.cli import main
assert main(["inspect", {str(CASES["openai-tf"].source)!r}]) == 0
assert main(["convert", "-i", {str(CASES["nshepperd"].source)!r}, "-o", {str(out)!r}]) == 1
assert not sys.modules.keys() & {{"transformers", "tensorflow"}}
"""
    result = python("-c", code)
    assert (
        result.returncode == 0
        and result.stderr.startswith("error: ")
        and "--n-head" in result.stderr
    )


def test_the_functions_print_nothing(out, capfd):
    hf_gpt2_port.convert(SOURCE, out, prompt="To be")
    hf_gpt2_port.verify(SOURCE, out)
    hf_gpt2_port.load(SOURCE)
    hf_gpt2_port.inspect(SOURCE)
    assert capfd.readouterr() == ("", "")


def test_progress_shows_on_a_terminal(cli, out, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, stdout, stderr = cli("convert", "-i", SOURCE, "-o", out)
    assert "Writing" in stderr and "Comparing" in stderr and "Writing" not in stdout


def test_every_command_answers_in_json(cli, hub, mirror, out, tmp_path):
    answers = {}
    for arguments in (
        (
            "convert",
            "-i",
            SOURCE,
            "-o",
            out,
            "--no-pad-vocab",
            "--dtype",
            "float16",
            "--license",
            "mit",
        ),
        ("inspect", "-i", CASES["scratch-lora"].source),
        ("score", "-i", SOURCE, "--text", ROOT / "LICENSE"),
        ("verify", "-i", SOURCE, out),
        ("export", "-i", out, "--to", "scratch", "-o", tmp_path / "exported"),
        ("download", "124M", "-o", tmp_path / "models", "--base-url", mirror.url),
        ("push", out, "account/model", "--public"),
    ):
        status, stdout, stderr = cli(*arguments, "--json")
        assert (status, stderr) == (0, "")
        answers[arguments[0]] = json.loads(stdout)
    assert all(answer["ok"] for answer in answers.values())
    assert (answers["convert"]["model"]["vocab_size"], answers["verify"]["model"]["dtype"]) == (
        250,
        "float16",
    )
    assert answers["score"]["loss"] == pytest.approx(math.log(answers["score"]["perplexity"]))
    assert answers["score"]["tokens"] > 100
    assert answers["inspect"]["needs"].keys() == {"--n-head", "--lora-scale"}
    assert (
        answers["push"]["files"].keys() == contents(out).keys()
        and answers["push"]["private"] is False
    )


@pytest.mark.parametrize("labels", [["ham,spam"], ["ham", "spam"]])
def test_labels_with_commas_or_spaces(labels, cli, out):
    cli(
        "convert",
        "-i",
        CASES["scratch-classifier"].source,
        "-o",
        out,
        "--n-head",
        4,
        "--labels",
        *labels,
    )
    assert json.loads((out / "config.json").read_text())["id2label"] == {"0": "ham", "1": "spam"}


def test_a_mismatch_is_verifys_answer(cli, out):
    cli("convert", "-i", SOURCE, "-o", out)
    assert cli("verify", "-i", SOURCE, out)[1].endswith(f"{out} matches.\n")
    edit_json(out / "config.json", n_head=2)
    status, stdout, stderr = cli("verify", "-i", SOURCE, out)
    assert (status, stderr) == (1, "") and "head count" in stdout
    assert "head count" in json.loads(cli("verify", "-i", SOURCE, out, "--json")[1])["problems"][0]


def test_an_error_is_one_message_with_no_control_codes(cli, tmp_path, out):
    path = saved({"\x1b[2J": 1}, tmp_path / "w.pt")
    status, stdout, stderr = cli("convert", "-i", path, "-o", out)
    assert (status, stdout) == (1, "")
    assert stderr.startswith(f"error: {path}") and stderr.count("\n") == 1 and "\x1b" not in stderr


def test_a_second_input_is_refused(cli, out):
    status, _, stderr = cli("convert", "-i", SOURCE, "--input", CASES["mingpt"].source, "-o", out)
    assert status == 2 and "takes one" in stderr and not out.exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["convert", "-i", "x"], "-o/--output"),
        (["inspect", "x", "--n-head", "four"], "four"),
        (["inspect", "x", "--heads"], "--heads"),
        (["transmute"], "transmute"),
    ],
)
def test_a_malformed_command_line_answers_in_json(words, cause, cli):
    status, stdout, stderr = cli(*words, "--json")
    answer = json.loads(stdout)
    assert (status, answer["ok"]) == (2, False)
    assert cause in answer["error"] and stderr.startswith("usage:")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "status"), [(">&-", 0), (">&- 2>&-", 0), ("| true", 0), ("> /dev/full", 1)]
)
def test_an_output_that_cannot_be_printed_to(redirection, status, out):
    words = [
        sys.executable,
        "-m",
        "hf_gpt2_port",
        "export",
        "-i",
        SOURCE,
        "-o",
        out,
        "--to",
        "llmc",
    ]
    line = f"set -o pipefail; {shlex.join(map(str, words))} {redirection}"
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
    assert done.returncode == status and (out / "model.bin").exists()
    assert done.stderr == status * (
        "error: The result could not be printed: No space left on device. Any output is complete.\n"
    )


@pytest.mark.parametrize(
    ("step", "said"), [("_flush", "earlier output is intact"), ("shutil.rmtree", "new output")]
)
def test_ctrl_c_says_which_output_is_there(step, said, cli, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cli("convert", "-i", CASES["mingpt"].source, "-o", out)
    with monkeypatch.context() as patch:
        patch.setattr(f"hf_gpt2_port.plumbing.staging.{step}", interrupt)
        status, _, stderr = cli("convert", "-i", SOURCE, "-o", out, "--overwrite")
    assert status == 130 and said in stderr
    CASES["mingpt" if "earlier" in said else "transformer-lm"].assert_loads_from(out)


def test_ctrl_c_says_what_happened(cli, out, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("hf_gpt2_port.verification.written.check_folder", interrupt)
    status, stdout, stderr = cli("convert", "-i", SOURCE, "-o", out, "--json")
    assert json.loads(stdout) == {"ok": False, "error": stderr.strip(), "problems": []}
    assert status == 130 and "Interrupted" in stderr and not list(out.parent.iterdir())
