"""The benchmark's jobs keep up with the product. Nothing here is timed."""

import re

import pytest

import hf_gpt2_port
from benchmarks.catalogue import JOBS
from benchmarks.sources import WRITERS, generate
from hf_gpt2_port.cli.parser import build_parser
from hf_gpt2_port.formats.registry import BUILT_IN


def test_every_command_export_and_kind_of_source_has_a_job():
    commands = re.findall(r"(?m)^    (\w+) ", build_parser().format_help())
    assert {job.command.split()[0] for job in JOBS if job.command} == set(commands)
    targets = {job.command.split()[-1] for job in JOBS if job.name.startswith("export")}
    assert targets == {name for name, _, exports in BUILT_IN if exports}
    assert {job.kind for job in JOBS} == set(WRITERS)


# Those left out need TensorFlow, processes of their own, --model, or a path to one file.
@pytest.mark.parametrize("kind", sorted(set(WRITERS) - {"openai-tf", "fsdp", "own", "run", "zip"}))
def test_a_generated_source_is_read_with_its_head_count(kind, tmp_path):
    generate(kind, "tiny", tmp_path / kind)
    report = hf_gpt2_port.inspect(tmp_path / kind)
    assert report.model["n_head"] == 3 and report.needs.keys() <= {"--activation"}
