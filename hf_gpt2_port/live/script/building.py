"""Build the model where the script does not: from the user's expression, or from its classes."""

import ast
import builtins
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from hf_gpt2_port.live.script.names import FREE_TO_CHANGE, SETTINGS_STEM, is_head_count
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


def evaluated(script: Script, known: Known, code: OwnCode, prefers_record: bool) -> nn.Module:
    """Return the module that the expression of --model builds."""
    text = script.expression or ""
    module = value_of(text, "--model", script, known, code, prefers_record)
    if not isinstance(module, nn.Module):
        raise UsageError(
            f"In --model, {text} is no module: {type(module).__name__}.",
            f"Write the call that builds your model, as in '{script.file.name}:GPT(config)'.",
        )
    return module


def value_of(
    text: str,
    flag: str,
    script: Script,
    known: Known,
    code: OwnCode,
    prefers_record: bool = False,
    others: Sequence[dict[str, Any]] = (),
) -> Any:
    """Evaluate the expression that the user gave to a flag, where the script now stands.

    A name is the script's, or else that of one of its modules, or else a recorded setting.
    `prefers_record` puts the recorded settings before the script's own values. `others` are
    further variables of the script's.
    """
    tree = ast.parse(text, mode="eval")
    running = [frame.f_locals for frame in code.frames()]
    main, *imported = code.namespaces()
    own = _merged([main, *running, *imported, *others])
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
        return eval(compile(tree, f"<{flag}>", "eval"), names)
    except (Exception, SystemExit) as error:
        finding = f"{flag} could not build {text}: {described(error)}."
        raise UsageError(finding, _advice(error, script)) from error


def model_classes(code: OwnCode) -> list[type[nn.Module]]:
    """List the user's own module classes. The whole model is usually the last in its file."""
    values = (value for names in code.namespaces() for value in reversed(list(names.values())))
    classes = (value for value in values if isinstance(value, type) and code.defines(value))
    return list(dict.fromkeys(each for each in classes if issubclass(each, nn.Module)))


def built_from_record(
    known: Known, code: OwnCode, values: int, *, allows_defaults: bool
) -> Iterator[nn.Module]:
    """Build each class with the recorded settings, in each way that their names suggest.

    `values` is the number of values in the checkpoint. Without `allows_defaults`, the record must
    have every setting that the class or its config takes.
    """
    settings = _as_objects(known.settings)
    for kind in model_classes(code) if allows_defaults or settings else ():
        for build, unrecorded in _ways_to_build(kind, settings, known.n_head, code):
            module = None
            if allows_defaults or all(map(FREE_TO_CHANGE.search, unrecorded)):
                with suppress(Exception, SystemExit), _at_most(LARGEST_SURPLUS * values):
                    module = build()
            if module is not None:
                yield module


def _ways_to_build(
    kind: type[nn.Module], settings: Recorded, n_head: int | None, code: OwnCode
) -> Iterator[tuple[Callable[[], nn.Module], list[str]]]:
    """Yield each way, with the names of the settings that it leaves at their defaults."""
    names = _parameters(kind)
    direct = _matching(names, settings, n_head)
    rest = [name for name in names if name not in direct]
    if rest and rest[0] == names[0] and (len(names) == 1 or SETTINGS_STEM.search(names[0])):
        for make, unrecorded in _configs(settings, n_head, code):
            yield partial(lambda make: kind(make(), **direct), make), [*unrecorded, *rest[1:]]
    yield partial(kind, **direct), rest


def _configs(
    settings: Recorded, n_head: int | None, code: OwnCode
) -> Iterator[tuple[Callable[[], object], list[str]]]:
    """Yield ways to make a config: from the file's own ones, from its classes, or as recorded."""
    named = [(k, v) for names in code.namespaces() for k, v in names.items() if k[:2] != "__"]
    configs = [v for k, v in named if SETTINGS_STEM.search(k) and not inspect.ismodule(v)]
    for config in sorted(configs, key=lambda each: isinstance(each, type)):
        if isinstance(config, dict):
            keys = list(map(str, config))
        elif code.defines(kind := config if isinstance(config, type) else type(config)):
            held = {**vars(kind), **_attributes(config)}
            plain = (k for k, v in held.items() if isinstance(v, str | int | float | None))
            keys = [key for key in (*plain, *_parameters(kind)) if key[0] != "_"]
        else:
            continue
        changes = _matching(keys, settings, n_head)
        yield partial(_changed, config, changes), [key for key in keys if key not in changes]
    yield partial(Recorded, settings), []


def _attributes(config: Any) -> dict[str, Any]:
    """Return a config's attributes. A class may set them only as it is called."""
    with suppress(Exception):
        return dict(vars(config() if isinstance(config, type) else config))
    return {}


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


def _matching(names: list[str], settings: Recorded, n_head: int | None) -> dict[str, Any]:
    """Pick the recorded settings that have these names, in any case, and the head count."""
    lower = {name.lower(): value for name, value in settings.items()}
    found = {name: lower[name.lower()] for name in names if name.lower() in lower}
    return found | {name: n_head for name in names if n_head and is_head_count(name)}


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
