"""The base model that an adapter names: a folder of its own project, or a model on the Hub."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from hf_gpt2_port.errors import ANY_OUTPUT, MissingSettingError
from hf_gpt2_port.formats.toolkit.peft_config import read_peft_config
from hf_gpt2_port.formats.toolkit.settings import shown
from hf_gpt2_port.formats.toolkit.source import Source

# Only these few models have an id with no owner. Any other bare name is a folder's.
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*|gpt2(-(medium|large|xl))?|distilgpt2", re.ASCII)
# How far above the adapter training may have started, as with runs/name/checkpoint-500.
LEVELS = 3


def base_address(adapter: Source) -> str | Path:
    """Return where the base is, or ask for it."""
    config = read_peft_config(adapter)
    values = config.values if config else {}
    name, revision = values.get("base_model_name_or_path"), values.get("revision")
    if isinstance(name, str) and name and name.isprintable():
        typed, projects = Path(name.replace("\\", "/")), _projects(adapter)
        for folder in (project / typed for project in projects):
            is_model = os.path.isfile(folder / "config.json")  # noqa: PTH113  (names can be too long)
            if is_model and any(map(folder.resolve().is_relative_to, projects)):
                return folder
        is_path = len(typed.parts) > 1 and any(os.path.isdir(p / typed.parts[0]) for p in projects)  # noqa: PTH112
        if (
            HUB_ID.fullmatch(name)
            and not is_path
            and re.fullmatch(r"[\w./-]*", str(revision or ""))
        ):
            return f"hf:{name}" + (f"@{quote(str(revision), safe='')}" if revision else "")
    cause = f"its base, {shown(name)}, is not near it" if name else "it does not name its base"
    raise MissingSettingError(
        f"{adapter.origin} is an adapter, and {cause}.", name_the_base(adapter)
    )


def name_the_base(adapter: Source) -> str:
    """Return the next step for an adapter whose base cannot be had."""
    typed = adapter.files.as_typed(adapter.path) if adapter.path else "ADAPTER"
    return (
        "Name the model that it was trained on:\n"
        f"    gpt2-port convert -i BASE --adapter {typed} {ANY_OUTPUT}"
    )


def _projects(adapter: Source) -> list[Path]:
    """List the folders in which training may have run. An archive counts as unpacked in place."""
    if adapter.path is None:
        return []
    home, inside = adapter.path.parent.resolve(), []
    for folder, original in reversed(adapter.files.unpacked.items()):
        if home.is_relative_to(folder.resolve()):
            inside += [p for p in (home, *home.parents) if p.is_relative_to(folder.resolve())]
            if not original.is_file():  # a repository, which knows nothing of this machine
                return inside
            home = original.parent.resolve()
    around = (home, *home.parents[:LEVELS], Path.cwd().resolve())
    return [*inside, *(folder for folder in around if folder != folder.parent)]
