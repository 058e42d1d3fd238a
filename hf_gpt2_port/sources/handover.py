"""What the child process that ran the user's code hands back. It is read as data, like any file."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from hf_gpt2_port import errors
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.torch_file import read_zip
from hf_gpt2_port.model.checkpoint import Draft, Notes, Proof, Sample, Settings

WEIGHTS, ANSWER = "weights.pt", "answer.pt"
# The parent attaches these afterwards, from the checkpoint.
ATTACHED_LATER = ("vocabulary", "training")


def read_tree(path: Path) -> Any:
    """Map a file that one process has written for the other with save_torch."""
    return read_zip(path, SourceFiles(path.parent)).tree


def draft_as_data(draft: Draft) -> dict[str, Any]:
    """Turn a proven Draft into tensors and plain values."""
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


def draft_from_data(data: dict[str, Any]) -> Draft:
    """Undo `draft_as_data`."""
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


def error_as_data(error: errors.PortError) -> dict[str, str]:
    """Turn an error into its message, and the name of the public class that it belongs to."""
    public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {"kind": public.__name__, "message": str(error)}


def error_from_data(data: dict[str, str]) -> errors.PortError:
    """Undo `error_as_data`."""
    kinds = [errors.UsageError, errors.MissingSettingError, errors.OutOfMemoryError]
    kind = next((each for each in kinds if each.__name__ == data["kind"]), errors.CheckpointError)
    return kind(data["message"])
