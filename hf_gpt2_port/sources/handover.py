"""What passes between us and the child process that runs the user's script.

The child's answer is written as tensors and plain values, and is read as any checkpoint is.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_gpt2_port import errors
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.pickles import Blob
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.torch_file import read_zip
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.script import Known, Script
from hf_gpt2_port.model.checkpoint import Draft, Notes, Proof, Sample, Settings
from hf_gpt2_port.model.tensors import Tensors
from hf_gpt2_port.model.vocabulary import Example, Vocabulary
from hf_gpt2_port.options import ReadOptions
from hf_gpt2_port.tokenization.wanted import NOT_SOUGHT, ScriptsTokenizer, Wanted

if TYPE_CHECKING:
    from hf_gpt2_port.live.script.searching import Found

ANSWER = "answer.pt"
# The parent attaches these afterwards, from the checkpoint.
ATTACHED_LATER = ("vocabulary", "training")
ERRORS = (errors.UsageError, errors.MissingSettingError, errors.OutOfMemoryError)


@dataclass(frozen=True)
class Weights:
    """Where the child finds the checkpoint's tensors."""

    file: Path
    choice: str | None  # among several models in the file
    keys: dict[str, str]  # for each tensor's name, its key in the file

    def open(self, scratch: Path) -> Tensors:
        """Map the tensors."""
        stored = open_weights(self.file, SourceFiles(scratch), self.choice).tensors
        return {name: stored[key] for name, key in self.keys.items()}


@dataclass(frozen=True)
class Job:
    """What the child is to do. It writes its answer to the folder `exchange`."""

    script: Script
    known: Known
    options: ReadOptions
    exchange: Path
    weights: Weights | None  # if the model is wanted
    checkpoint_files: list[Path]
    allow_network: bool
    # If the tokenizer is wanted: the user's expression for it, if any, and what is known of it.
    tokenizer: tuple[str | None, Wanted] | None


@dataclass(frozen=True)
class Answer:
    """A proven model with its config and its tokenizer, or an error, and how the run went."""

    draft: Draft | None = None
    config: Mapping[Any, Any] = field(default_factory=dict)
    how: str = ""
    error: errors.PortError | None = None
    doubts: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the arguments not passed
    missed_paths: list[str] = field(default_factory=list)
    has_failed: bool = False
    asked_for_device: bool = False
    is_out_of_order: bool = False
    tokenizer: ScriptsTokenizer = NOT_SOUGHT


def found_as_data(found: "Found", as_typed: Callable[[str], str]) -> dict[str, Any]:
    """Turn a model that was found into data. `as_typed` corrects the paths in a sentence."""
    return {
        "draft": _draft_as_data(found.draft),
        "config": _plain(found.config),
        "how": found.how,
        "doubts": list(map(as_typed, found.doubts)),
        "defaults": _plain(found.defaults),
    }


def tokenizer_as_data(found: ScriptsTokenizer, as_typed: Callable[[str], str]) -> dict[str, Any]:
    """Turn a script's tokenizer into one string of JSON, which is read far faster than a pickle."""
    data = vars(found) | {"question": as_typed(found.question)}
    if vocabulary := found.vocabulary:
        vocabulary = replace(vocabulary, trainer_encode=None)
        data["vocabulary"] = {f.name: getattr(vocabulary, f.name) for f in fields(vocabulary)}
    return {"tokenizer": json.dumps(data)}


def error_as_data(error: errors.PortError, as_typed: Callable[[str], str]) -> dict[str, Any]:
    """Turn an error into its message, and the name of the public class that it belongs to."""
    kind = next((each for each in ERRORS if isinstance(error, each)), errors.CheckpointError)
    return {"error": [kind.__name__, as_typed(str(error))]}


def read_answer(path: Path) -> Answer:
    """Read what those have made."""
    data = read_zip(path, SourceFiles(path.parent)).tree
    if "draft" in data:
        data["draft"] = _draft_from_data(data["draft"])
    if "tokenizer" in data:
        data["tokenizer"] = _tokenizer_from_data(data["tokenizer"])
    if "error" in data:
        name, message = data["error"]
        kind = next((each for each in ERRORS if each.__name__ == name), errors.CheckpointError)
        data["error"] = kind(message)
    return Answer(**data)


def _tokenizer_from_data(text: str | Blob) -> ScriptsTokenizer:
    data = json.loads(bytes(text.data) if isinstance(text, Blob) else text)
    if entries := data["vocabulary"]:
        examples = [Example(*each) for each in entries["examples"]]
        data["vocabulary"] = Vocabulary(**entries | {"examples": examples})
    return ScriptsTokenizer(**data)


def _draft_as_data(draft: Draft) -> dict[str, Any]:
    assert draft.proof
    samples = [
        [sample.ids, sample.output, sample.is_logits, [sample.columns.stop, sample.columns.step]]
        for sample in draft.proof.samples
    ]
    data = {f.name: getattr(draft, f.name) for f in fields(draft) if f.name not in ATTACHED_LATER}
    return data | {
        "settings": asdict(draft.settings),
        "notes": asdict(draft.notes),
        "proof": {"samples": samples, "error": draft.proof.error},
    }


def _draft_from_data(data: dict[str, Any]) -> Draft:
    samples = [
        Sample(ids.owned(), output.owned(), is_logits, slice(0, *columns))
        for ids, output, is_logits, columns in data["proof"]["samples"]
    ]
    parts: dict[str, Any] = {
        "settings": Settings(**data["settings"]),
        "notes": Notes(**data["notes"]),
        "proof": Proof(samples, data["proof"]["error"]),
    }
    return Draft(**data | parts)


def journal_as_data(journal: Journal, as_typed: Callable[[str], str]) -> dict[str, Any]:
    """Turn what is known of how a run went into data."""
    return {
        "skipped": list(map(as_typed, journal.skipped)),
        "missed_paths": journal.missed_paths[:100],
        "has_failed": bool(journal.failures),
        "asked_for_device": journal.asked_for_device,
        "is_out_of_order": journal.is_out_of_order,
    }


def _plain(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(k): v for k, v in values.items() if type(v) in (str, int, float, bool, type(None))}
