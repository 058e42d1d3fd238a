"""What a format is given: an opened file of weights, and what lies around it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.sniffing import PICKLED, Kind, refuse_placeholder
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.state_dicts import WRAPPERS, StateDict
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.formats.toolkit.layout import Layout, best_fit
from hf_gpt2_port.formats.toolkit.lora_names import adapted_layers, without_factors
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.live.state import MODULE, STATE_DICT
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.options import ReadOptions, parse_renames
from hf_gpt2_port.plumbing.paths import beside, homes

STEP_FOLDER = re.compile(r"checkpoint-\d+")


@dataclass(frozen=True)
class Source:
    """An opened file of weights, or what has no path: a module or a state dict in memory."""

    path: Path | None
    state: StateDict
    files: SourceFiles
    options: ReadOptions
    is_live: bool = False  # whether it is a module, which will be run
    companions: list["Source"] = field(default_factory=list)
    # What the user should hear of, whether or not the source can be read.
    notices: list[str] = field(default_factory=list)
    # Each side file is parsed once, so that a collection of settings is known by its identity.
    _parsed: dict[Path, dict[str, Any]] = field(default_factory=dict)

    @property
    def is_torch(self) -> bool:
        """Whether it is something that PyTorch code writes."""
        return self.state.kind in (None, *PICKLED, Kind.SAFETENSORS)

    @property
    def is_renamed(self) -> bool:
        """Whether --rename changed the name of any tensor that it kept."""
        return any(name not in ("", WRAPPERS.sub("", key)) for key, name in self.names.items())

    @property
    def origin(self) -> str:
        """What messages call the source."""
        return str(self.path or (MODULE if self.is_live else STATE_DICT))

    @property
    def split_pattern(self) -> str | None:
        """The user's word on how the tokenizer splits a text."""
        return self.options.get("split_pattern")

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """The renamed tensors, less any LoRA adapters, which shared code applies afterwards."""
        return without_factors(self.renamed)

    @cached_property
    def lora_layers(self) -> set[str]:
        """The layers that have any part of a LoRA adapter."""
        return adapted_layers(self.renamed)

    @cached_property
    def renamed(self) -> dict[str, LazyTensor]:
        """The tensors by their names after --rename, less those that it renames to nothing."""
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
        """For each key, its name without wrappers' prefixes and after --rename."""
        names = {key: WRAPPERS.sub("", key) for key in self.state.tensors}
        for pattern, replacement in parse_renames(self.options.get("rename")):
            names = {key: name and pattern.sub(replacement, name) for key, name in names.items()}
        return names

    def fits(self, layouts: Sequence[Layout]) -> bool:
        """Tell whether one of these layouts finds a model in the tensors."""
        return best_fit(layouts, self.tensors).is_good

    def entry(self, key: str) -> dict[Any, Any]:
        """Return the fields of a dict or an object that the trainer saved beside the weights."""
        return fields(self.state.beside.get(key))

    def module_config(self) -> dict[Any, Any]:
        """Return the `config` of a whole module, or of the first submodule that has one."""
        configs = (fields(fields(module).get("config")) for module in self.state.modules.values())
        return next(filter(None, configs), {})

    @cached_property
    def folders(self) -> list[Path]:
        """The file's real folder and, if it is a link, that of the file that it leads to."""
        return homes(self.path) if self.path else []

    @cached_property
    def above(self) -> list[Path]:
        """The run's folder, if the weights are in one that is made for a step or for ranks."""
        return [
            f.parent for f in self.folders if self.state.is_sharded or STEP_FOLDER.fullmatch(f.name)
        ]

    def beside(self, name: str) -> Path | None:
        """Find the file of this name beside the weights, or else in the folder `above`."""
        nearby = (self.path, *(folder / name for folder in self.above)) if self.path else ()
        return next(filter(None, (beside(path, name) for path in nearby)), None)

    def json(self, name: str) -> dict[str, Any]:
        """Parse the file of this name beside the weights. Empty if there is none."""
        return self.parsed(self.beside(name))

    def parsed(self, path: Path | None) -> dict[str, Any]:
        """Parse a JSON file, once however often it is asked for. Empty if there is no path."""
        if path is None:
            return {}
        if path not in self._parsed:
            self._parsed[path] = self.files.json(path)
        return self._parsed[path]

    def entry_record(self, key: str, schema: Schema) -> Record:
        """Return the settings that the trainer saved under this key, beside the weights."""
        return Record(f"{key} of {self.origin}", self.entry(key), schema)

    def file_record(self, name: str, schema: Schema) -> Record:
        """Return the settings in the JSON file of this name, beside the weights."""
        return Record(self.beside(name), self.json(name), schema)

    def open(self, path: Path) -> "Source":
        """Open another file of the same checkpoint, such as a rank's."""
        state = open_weights(path, self.files, self.options.get("weights"))
        other = replace(self, path=path, state=state, companions=[])
        self.companions.append(other)
        return other


def follow(named: object, projects: Iterable[Path]) -> list[Path]:
    """List the `meanings` of a path to a part of the source, and refuse a failed download."""
    found = meanings(named, projects)
    for place in found:
        refuse_placeholder(place)
    return found


def meanings(named: object, projects: Iterable[Path]) -> list[Path]:
    """List the files that a path named in a checkpoint could mean, inside `projects` only."""
    if not isinstance(named, str) or not named.isprintable():
        return []
    relative = Path(named.replace("\\", "/"))
    return [
        place
        for project in projects
        for place in (project / relative, project / relative.name)
        if beside(place, place.name) and place.resolve().is_relative_to(project.resolve())
    ]
