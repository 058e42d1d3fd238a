"""What the user named in `--model`, and the circumstances in which it is to run."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from hf_gpt2_port.plumbing.paths import project_folder


@dataclass(frozen=True)
class Script:
    """A .py or .ipynb file. All paths are the originals', and absolute."""

    file: Path
    expression: str | None
    arguments: list[str]
    time_limit: int
    users_folder: Path  # the current one of the command
    folder: Path  # the current one while it runs
    # What the script is told when it asks which device there is. It always gets the CPU.
    device: str = "cpu"
    # Whether a notebook's cells run in the order of their execution counts.
    follows_counts: bool = False

    @property
    def own_folders(self) -> list[Path]:
        """The folders from which its author may have started it."""
        home = self.file.parent
        return list(dict.fromkeys([home, self.users_folder, project_folder(home) or home]))

    def above_package(self, imported: set[str]) -> Path:
        """Return the folder above the file's package, given the top-level names that it imports.

        The package is the folder that the file imports by name, or the highest with an __init__.py.
        """
        home = self.file.parent
        named = [folder for folder in (home, *home.parents) if folder.name in imported - {""}]
        packages = takewhile(lambda folder: (folder / "__init__.py").is_file(), home.parents)
        return [home, *packages, *named[:1]][-1].parent


@dataclass(frozen=True)
class Known:
    """What the checkpoint and the user say about the model, as plain values."""

    origin: str
    # The entries beside the weights by name, such as model_args, and all settings in one table.
    entries: dict[str, Any]
    settings: dict[str, Any]
    given_heads: int | None
    recorded_heads: int | None
    saved_from: str  # the kind of device

    @property
    def n_head(self) -> int | None:
        """The head count that the model must have, if anything says."""
        return self.given_heads or self.recorded_heads

    def allows(self, n_head: int | None) -> bool:
        """Tell whether a model may have this head count, for all that is known."""
        return self.n_head in (None, n_head)
