"""What a format is given, and what it must provide."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.state_dicts import StateDict
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.formats.settings import Record, Schema
from hf_gpt2_port.layouts.layout import Layout, best_fit
from hf_gpt2_port.options import ReadOptions, parse_renames
from hf_gpt2_port.paths import beside, homes
from hf_gpt2_port.sniffing import Kind, refuse_placeholder
from hf_gpt2_port.tensors import LazyTensor
from hf_gpt2_port.tokenization.vocabulary import Vocabulary

# What DataParallel, torch.compile and their kin put into names, at any depth.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")


@dataclass(frozen=True)
class Source:
    """An opened file of weights, or a live module, which has no path."""

    path: Path | None
    state: StateDict
    files: SourceFiles
    options: ReadOptions
    companions: list["Source"] = field(default_factory=list)
    # Each side file is parsed once, so that a collection of settings is known by its identity.
    _parsed: dict[Path, dict[str, Any]] = field(default_factory=dict)

    @property
    def is_torch(self) -> bool:
        return self.state.kind in (Kind.ZIP, Kind.TORCH_LEGACY, Kind.SAFETENSORS)

    @property
    def is_renamed(self) -> bool:
        """Whether --rename changed the name of any tensor that it kept."""
        return any(name not in ("", WRAPPERS.sub("", key)) for key, name in self.names.items())

    @property
    def origin(self) -> str:
        return str(self.path or "the module")

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """After --rename, which drops a tensor by renaming it to nothing."""
        tensors: dict[str, LazyTensor] = {}
        for key, name in self.names.items():
            if name in tensors:
                raise UsageError(
                    f"In {self.origin}, {key} and another tensor both end up as {name}. "
                    "Keep them apart with --rename."
                )
            if name:
                tensors[name] = self.state.tensors[key]
        return tensors

    @cached_property
    def names(self) -> dict[str, str]:
        names = {key: WRAPPERS.sub("", key) for key in self.state.tensors}
        for pattern, replacement in parse_renames(self.options.get("rename")):
            names = {key: name and pattern.sub(replacement, name) for key, name in names.items()}
        return names

    def fits(self, layouts: Sequence[Layout]) -> bool:
        return best_fit(layouts, self.tensors).is_good

    def entry(self, key: str) -> dict[Any, Any]:
        """A dict or an object that the trainer saved beside the weights."""
        return fields(self.state.beside.get(key))

    def module_config(self) -> dict[Any, Any]:
        """The `config` attribute of a whole module, or of the first submodule that has one."""
        configs = (fields(fields(module).get("config")) for module in self.state.modules.values())
        return next(filter(None, configs), {})

    @property
    def folders(self) -> list[Path]:
        return homes(self.path) if self.path else []

    def beside(self, name: str) -> Path | None:
        return beside(self.path, name) if self.path else None

    def json(self, name: str) -> dict[str, Any]:
        """Parse the file of this name beside the weights. Empty if there is none."""
        if (path := self.beside(name)) is None:
            return {}
        if path not in self._parsed:
            self._parsed[path] = self.files.json(path)
        return self._parsed[path]

    def open(self, path: Path) -> "Source":
        """Another file of the same checkpoint."""
        state = open_weights(path, self.files, self.options.get("weights"))
        other = replace(self, path=path, state=state, companions=[])
        self.companions.append(other)
        return other


@dataclass(frozen=True)
class RunFiles:
    """What a trainer calls its checkpoints, to pick the right one when given a folder."""

    trainer: str
    # Regexes for the end of a path, the best first. Among matches, the highest `step` group wins,
    # and different `run` groups are different runs.
    patterns: Sequence[str]
    # Whether the trainer's own pointer to its latest checkpoint names this file.
    is_current: Callable[[Path], bool] = lambda path: False


@dataclass(frozen=True)
class Format:
    name: str
    layouts: Sequence[Layout]
    claims: Callable[[Source], bool]
    read: Callable[[Source], Checkpoint]
    tokenizer: Callable[[Source, Checkpoint], Vocabulary | None] = lambda source, checkpoint: None
    run_files: RunFiles | None = None
    # The settings that the trainer saves. Shared code applies them after `read`.
    records: Callable[[Source], Sequence[Record]] = lambda source: ()
    # The keys of the model's own settings, for those that turn up anywhere else.
    schema: Schema = field(default_factory=Schema)
    # If the trainer's activation is a module: the classes of its own that compute the usual one.
    activation_classes: Sequence[str] | None = None


def follow(named: object, projects: Iterable[Path]) -> list[Path]:
    """The files that a path named in a checkpoint could mean, inside the trainer's project only."""
    if not isinstance(named, str) or not named.isprintable():
        return []
    relative = Path(named.replace("\\", "/"))
    found = [
        place
        for project in projects
        for place in (project / relative, project / relative.name)
        if beside(place, place.name) and place.resolve().is_relative_to(project.resolve())
    ]
    for place in found:
        refuse_placeholder(place)
    return found
