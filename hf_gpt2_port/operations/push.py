"""`push`: a folder to the Hub, in one commit."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Unpack

from hf_gpt2_port.errors import CheckpointError, PortError, some
from hf_gpt2_port.hub.model_files import model_files
from hf_gpt2_port.hub.upload import Repository
from hf_gpt2_port.options import TEXT, LocalPath, PushOptions, UploadOptions
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.plumbing.arguments import checked, flag_name
from hf_gpt2_port.plumbing.paths import user_path
from hf_gpt2_port.plumbing.progress import showing
from hf_gpt2_port.report import Result, table


@dataclass(frozen=True, repr=False)
class Upload(Result):
    """What a push sent, or would send. `str` gives the summary that the command prints."""

    repo_id: str
    files: dict[str, int]  # their sizes, by name
    left_out: list[str]
    changed: list[str]  # since the conversion
    # These three are unknown in a dry run.
    removed: list[str] | None = None
    private: bool | None = None
    url: str | None = None

    def __str__(self) -> str:
        files = [f"{name} ({size:,} bytes)" for name, size in self.files.items()]
        visibility = "private" if self.private else "public"
        note = (
            f"changed since the conversion: {some(self.changed)}. So this model is not the one "
            f"that was verified: it goes without {conversion_json.NAME}, and without our part of "
            "the card."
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


@checked
def push(
    folder: LocalPath, repo_id: Annotated[str, TEXT], **options: Unpack[PushOptions]
) -> Upload:
    """Upload the model's files, and no others. A new repository is private unless `public`."""
    repository, path = Repository(repo_id, options), user_path(folder)
    try:
        model = model_files(path)
        sizes = {
            name: len(contents) if isinstance(contents, bytes) else contents.stat().st_size
            for name, contents in model.contents.items()
        }
        sent = {name.partition("/")[0] for name in sizes}
        left_out = sorted(entry.name for entry in path.iterdir() if entry.name not in sent)
        if options.get("dry_run"):
            return Upload(repo_id, sizes, left_out, model.changed)
        with showing(bool(options.get("progress"))):
            commit = repository.commit(model.contents)
    except OSError as error:
        raise CheckpointError(
            f"Could not read {error.filename or folder}: {error.strerror}. Check its permissions."
        ) from error
    return Upload(
        repo_id, sizes, left_out, model.changed, commit.removed, commit.private, commit.url
    )


def push_converted(
    folder: Path, repo_id: str, options: UploadOptions, progress: bool
) -> str | None:
    """Push a new folder and return its URL. A failure says how to push it later."""
    try:
        return push(folder, repo_id, progress=progress, **options).url
    except PortError as error:
        words = ["gpt2-port", "push", str(folder), repo_id]
        for name, value in options.items():
            flag = flag_name(name)
            words += [flag] if value is True else [flag, str(value)] if value else []
        advice = f"{folder} is complete. To upload it: {shlex.join(words)}"
        raise type(error)(f"{error}\n{advice}") from None
