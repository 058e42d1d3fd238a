"""Build the model where the script does not: from the user's expression, or from its classes."""

import ast
import builtins
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.live.blame import described
from hf_gpt2_port.live.script.names import SETTINGS_STEM, is_head_count
from hf_gpt2_port.live.script.own_code import OwnCode
from hf_gpt2_port.live.script.script import Known, Script
from hf_gpt2_port.plumbing.paths import code_files

# A model may be built with separate weights that it then ties, but not with this many times more.
LARGEST_SURPLUS = 4


class Recorded(dict[str, Any]):
    """Recorded settings, which may have been a dict or an object."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the checkpoint does not record {name}")
        return self[name]


def evaluated(script: Script, known: Known, code: OwnCode, *, prefers_record: bool) -> nn.Module:
    """Evaluate the user's expression where the script now stands.

    A name is the script's, or else that of one of its modules, or else a recorded setting.
    `prefers_record` puts the recorded settings before the script's own values.
    """
    text = script.expression or ""
    tree = ast.parse(text, mode="eval")
    running = [frame.f_locals for frame in code.frames()]
    main, *imported = code.namespaces()
    own = _merged([main, *running, *imported])
    recorded = _as_objects({**known.settings, **known.entries})
    # The checkpoint supplies values, and never replaces code.
    recorded = {
        name: value
        for name, value in recorded.items()
        if not callable(own.get(name)) and not hasattr(builtins, name)
    }
    names = _merged([recorded, own] if prefers_record else [own, recorded])
    try:
        names |= {name: import_module(name) for name in _modules_in(tree, names, script)}
        module = eval(compile(tree, "<--model>", "eval"), names)
    except (Exception, SystemExit) as error:
        finding = f"--model could not build {text}: {described(error)}."
        raise UsageError(finding, _advice(error, script)) from error
    if not isinstance(module, nn.Module):
        raise UsageError(
            f"In --model, {text} is no module: {type(module).__name__}.",
            f"Write the call that builds your model, as in '{script.file.name}:GPT(config)'.",
        )
    return module


def model_classes(code: OwnCode) -> list[type[nn.Module]]:
    """List the user's own module classes. The whole model is usually the last in its file."""
    values = (value for names in code.namespaces() for value in reversed(list(names.values())))
    classes = (value for value in values if isinstance(value, type) and code.defines(value))
    return list(dict.fromkeys(each for each in classes if issubclass(each, nn.Module)))


def built_from_record(known: Known, code: OwnCode, values: int, least: int) -> Iterator[nn.Module]:
    """Build each class in each way that names suggest, with at `least` so many recorded settings.

    `values` is the number of values in the checkpoint.
    """
    settings = _as_objects(known.settings)
    for kind in model_classes(code):
        for build, used in _ways_to_build(kind, settings, known.n_head, code):
            module = None
            with suppress(Exception, SystemExit), _at_most(LARGEST_SURPLUS * values):
                module = build() if used >= least else None
            if module is not None:
                yield module


def _ways_to_build(
    kind: type[nn.Module], settings: Recorded, n_head: int | None, code: OwnCode
) -> Iterator[tuple[Callable[[], nn.Module], int]]:
    """Yield each way, with the number of recorded settings that it uses."""
    names = _parameters(kind)
    direct = _matching(names, settings, n_head)
    first = next(iter(names), None)
    if first and first not in direct and (len(names) == 1 or SETTINGS_STEM.search(first)):
        for make, used in _configs(settings, n_head, code):
            yield partial(lambda make: kind(make(), **direct), make), used
    yield partial(kind, **direct), len(direct)


def _configs(
    settings: Recorded, n_head: int | None, code: OwnCode
) -> Iterator[tuple[Callable[[], object], int]]:
    """Yield ways to make a config: from the file's own ones, from its classes, or as recorded."""
    named = [(k, v) for names in code.namespaces() for k, v in names.items() if k[:2] != "__"]
    configs = [v for k, v in named if SETTINGS_STEM.search(k) and not inspect.ismodule(v)]
    for config in sorted(configs, key=lambda each: isinstance(each, type)):
        is_class = isinstance(config, type)
        if isinstance(config, dict) or code.defines(config if is_class else type(config)):
            keys = config if isinstance(config, dict) else dir(config)
            changes = _matching(
                [*keys, *(_parameters(config) if is_class else ())], settings, n_head
            )
            yield partial(_changed, config, changes), len(changes)
    yield partial(Recorded, settings), len(settings)


def _changed(config: Any, changes: dict[str, Any]) -> object:
    if isinstance(config, dict):
        return Recorded(config | changes)
    if isinstance(config, type):
        taken = _parameters(config)
        config = config(**{name: value for name, value in changes.items() if name in taken})
        changes = {name: value for name, value in changes.items() if name not in taken}
    config = copy(config)
    for name, value in changes.items():
        with suppress(AttributeError):  # a property, which follows from the others
            object.__setattr__(config, name, value)
    return config


def _parameters(kind: type) -> list[str]:
    with suppress(TypeError, ValueError):
        found = inspect.signature(kind).parameters.values()
        return [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return []


def _matching(names: list[Any], settings: Recorded, n_head: int | None) -> dict[str, Any]:
    """Pick the recorded settings that have these names, in any case, and the head count."""
    lower = {name.lower(): value for name, value in settings.items()}
    plain = [name for name in names if isinstance(name, str) and not name.startswith("_")]
    found = {name: lower[name.lower()] for name in plain if name.lower() in lower}
    return found | {name: n_head for name in plain if n_head and is_head_count(name)}


@contextmanager
def _at_most(values: int) -> Iterator[None]:
    """Give up on a module that grows far larger than the checkpoint, whatever its record says."""

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal values
        values -= parameter.numel()
        if values < 0:
            raise MemoryError

    with register_module_parameter_registration_hook(count):
        yield


def _merged(spaces: list[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: value for space in reversed(spaces) for name, value in space.items()}


def _as_objects(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return Recorded({name: _as_objects(each) for name, each in value.items()})


def _modules_in(tree: ast.AST, names: dict[str, Any], script: Script) -> set[str]:
    """List the user's modules that an expression names, as in `settings.Config()`."""
    wanted = set()
    for node in ast.walk(tree):
        dotted = ast.unparse(node.value) if isinstance(node, ast.Attribute) else ""
        is_new = re.fullmatch(r"[\w.]+", dotted) and dotted.partition(".")[0] not in names
        files = (folder / f"{dotted.replace('.', '/')}.py" for folder in script.own_folders)
        if is_new and any(map(Path.is_file, files)):
            wanted |= {dotted, dotted.partition(".")[0]}
    return wanted


def _advice(error: BaseException, script: Script) -> str:
    """Say which of the project's files defines a missing name, by reading them."""
    name = error.name if isinstance(error, NameError) else None
    for folder in script.own_folders if name else ():
        for file, text in code_files(folder):
            module = ".".join(file.relative_to(folder).with_suffix("").parts)
            is_importable = file.suffix == ".py" and re.fullmatch(r"[\w.]+", module)
            if is_importable and re.search(rf"^(class |def )?{name}\b *[(:=]", text, re.MULTILINE):
                return f"{file} defines {name}. To take it from there, write {module}.{name}."
    return f"Correct the expression, or {script.file.name}."
