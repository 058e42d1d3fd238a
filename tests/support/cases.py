"""The checkpoints in tests/cases, and ways to judge what becomes of them."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hf_gpt2_port
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.plumbing.spelling import keeping_flags
from hf_gpt2_port.sources.locating import locate

# Their base is a folder beside them, so they are no model by themselves.
ADAPTERS = ("peft-lora", "peft-patterns", "peft-resized", "peft-classifier")
ROOT = Path(__file__).parents[2]
# Right conversions are within 5e-6. The nearest wrong one, the other GELU form, is 1.7e-4 away.
TOLERANCE = 5e-5


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def folder(self):
        return ROOT / "tests" / "cases" / self.name / "input"

    @cached_property
    def facts(self):
        return json.loads((self.folder.parent / "case.json").read_text(encoding="utf-8"))

    @cached_property
    def expected(self):
        return load_file(self.folder.parent / "expected.safetensors")

    @property
    def source(self):
        return self.folder / self.facts["input"]

    @property
    def options(self):
        """Only what the files do not record."""
        facts = self.facts
        needed = {} if facts["n_head_recorded"] else {"n_head": facts["n_head"]}
        needed |= (
            {} if facts.get("activation_recorded", True) else {"activation": facts["activation"]}
        )
        needed |= {"adapter": self.folder / facts["adapter"]} if "adapter" in facts else {}
        return needed | {key: facts[key] for key in ("lora_scale",) if key in facts}

    def copy(self, target):
        """Returns the copy of `source`."""
        shutil.copytree(self.folder, target)
        return target / self.facts["input"]

    def error(self, model):
        """How far a transformers model is from the trainer's own logits."""
        with torch.no_grad():
            hidden = model.float().transformer(self.expected["input_ids"]).last_hidden_state
            return self.logits_error(
                (model.score if hasattr(model, "score") else model.lm_head)(hidden)
            )

    def logits_error(self, logits):
        wanted = self.expected["logits"]
        errors = [logits[..., : wanted.shape[-1]] - wanted]
        if self.facts["task"] == "lm":
            total = logits[..., : self.facts["vocab_size"]].logsumexp(-1)
            errors.append(total - self.expected["logsumexp"])
        return max(error.abs().nan_to_num(torch.inf).max().item() for error in errors)

    def assert_loads_from(self, source, **options):
        assert self.error(hf_gpt2_port.load(source, **self.options | options)) < TOLERANCE


CASES = {p.parent.name: Case(p.parent.name) for p in sorted(ROOT.glob("tests/cases/*/case.json"))}


def cases_but(*names):
    return for_cases(*(name for name in CASES if name not in names))


def for_cases(*names):
    return pytest.mark.parametrize("case", [CASES[n] for n in names or CASES], ids=lambda c: c.name)


def opened(case, scratch):
    """A case's file of weights, as our own containers read it."""
    files = SourceFiles(scratch)
    return open_weights(locate(case.source, files, {}).path, files)


def refusal(source, out, **options):
    """What the command says of a conversion that must fail and leave nothing behind."""
    before = set(out.parent.iterdir())
    with keeping_flags(), pytest.raises(hf_gpt2_port.PortError) as caught:
        hf_gpt2_port.convert(source, out, **options)
    assert set(out.parent.iterdir()) == before
    return str(caught.value)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
