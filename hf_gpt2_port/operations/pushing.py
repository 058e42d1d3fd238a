"""`push`: a folder to the Hub, in one commit."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

from hf_gpt2_port import record
from hf_gpt2_port.errors import CheckpointError, PortError, some
from hf_gpt2_port.options import PathLike, UploadOptions, validate
from hf_gpt2_port.paths import user_path
from hf_gpt2_port.progress import showing
from hf_gpt2_port.publishing.contents import model_files
from hf_gpt2_port.publishing.repository import Repository
from hf_gpt2_port.report import table


@dataclass(frozen=True)
class Upload:
    repo_id: str
    files: dict[str, int]  # their sizes, by name
    left_out: list[str]
    changed: list[str]  # since the conversion
    # These three are unknown in a dry run.
    removed: list[str] | None = None
    private: bool | None = None
    url: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        files = [f"{name} ({size:,} bytes)" for name, size in self.files.items()]
        visibility = "private" if self.private else "public"
        note = (
            f"changed since the conversion: {some(self.changed)}. So this model is not the one "
            f"that was verified: it goes without {record.NAME}, and without our part of the card."
        )
        return table(
            {
                "Uploaded" if self.url else "Would send": files,
                "Left out": [some(self.left_out, 20)] if self.left_out else [],
                "Note": [note] if self.changed else [],
                "Removed": self.removed or [],
                "To": [f"{self.repo_id} ({visibility})", self.url] if self.url else [self.repo_id],
            }
        )


def push(
    folder: PathLike,
    repo_id: str,
    *,
    dry_run: bool = False,
    progress: bool = False,
    **options: Unpack[UploadOptions],
) -> Upload:
    """Upload the model's files, and no others. A new repository is private unless `public`."""
    validate(options, UploadOptions)
    repository, path = Repository(repo_id, options), user_path(folder)
    try:
        model = model_files(path)
        sizes = {
            name: len(contents) if isinstance(contents, bytes) else contents.stat().st_size
            for name, contents in model.contents.items()
        }
        sent = {name.partition("/")[0] for name in sizes}
        left_out = sorted(entry.name for entry in path.iterdir() if entry.name not in sent)
        if dry_run:
            return Upload(repo_id, sizes, left_out, model.changed)
        with showing(progress):
            commit = repository.commit(model.contents)
    except OSError as error:
        raise CheckpointError(
            f"Could not read {error.filename or folder}: {error.strerror}. Check its permissions."
        ) from error
    return Upload(
        repo_id, sizes, left_out, model.changed, commit.removed, commit.private, commit.url
    )


def check_repository(repo_id: str, options: UploadOptions) -> None:
    Repository(repo_id, options).check()


def push_converted(
    folder: Path, repo_id: str, options: UploadOptions, progress: bool
) -> str | None:
    """For `convert --push-to-hub`, where a failure must say that the folder is still there."""
    try:
        return push(folder, repo_id, progress=progress, **options).url
    except PortError as error:
        words = ["gpt2-port", "push", str(folder), repo_id]
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            words += [flag] if value is True else [flag, str(value)] if value else []
        advice = f"{folder} is complete. To upload it: {shlex.join(words)}"
        raise type(error)(f"{error}\n{advice}") from None
