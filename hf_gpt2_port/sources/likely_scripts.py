"""Find the script to suggest for --model, by reading the files near a checkpoint. None is run."""

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from hf_gpt2_port.errors import ANY_MODEL
from hf_gpt2_port.plumbing.paths import code_files, project_folder

TRAINS = re.compile(r"\.backward\(|\.fit\(|[Tt]rainer\.(train|run)\(|^\W*train\w*\(", re.MULTILINE)
# A file that only defines things has no such line.
IS_RUN = re.compile(r"__main__|^(for|while) |^(\w+ = )?[\w.]*(train|fit|main)\w*\(", re.MULTILINE)
NO_TRAINING_SCRIPT = re.compile(r"test|bench|eval|sample|generate|infer|chat|demo|finetun|sft")
# Parts of tensors' names that come from torch, and so are in nobody's script.
TORCHS_OWN = re.compile(r"(in_proj_)?(weight|bias)|module|_orig_mod|self_attn|(linear|norm)[12]")
LEAST_SHARE_OF_NAMES = 0.6


def suggested_model(weights: Path | None, keys: Collection[str], usual: str | None = None) -> str:
    """Return --model with a likely file, or with a placeholder if there is none.

    `usual` is the FILE:EXPRESSION that builds the model in its trainer's code.
    """
    names = {word for key in keys for word in key.split(".") if word.isidentifier()}
    names = {name for name in names if not TORCHS_OWN.fullmatch(name)}
    file, colon, expression = (usual or "").partition(":")
    for folder in _folders(weights):
        texts = dict(code_files(folder))
        defined = re.findall(r"(?m)^(?:class |def )?(\w+) *[(:=]", texts.get(folder / file, ""))
        if defined and set(re.findall(r"(\w+)\(", expression)) <= set(defined):
            return _flag(folder / file, colon + expression)
        if found := _likeliest(texts, names, weights):
            return _flag(found)
    return ANY_MODEL


def _flag(file: Path, expression: str = "") -> str:
    is_near = file.is_relative_to(Path.cwd().parent)
    return f"--model {shlex.quote(f'{os.path.relpath(file) if is_near else file}{expression}')}"


def _folders(weights: Path | None) -> list[Path]:
    """List the folders in which a checkpoint's code may be, the nearest first."""
    if weights is None:
        return [Path.cwd()]
    home = weights.absolute().parent
    above = [p for p in home.parents[:3] if any(p.glob("*.py")) or any(p.glob("*.ipynb"))]
    found = [home, *above, project_folder(home), Path.cwd()]
    return list(dict.fromkeys(filter(None, found)))


def _likeliest(texts: dict[Path, str], names: set[str], weights: Path | None) -> Path | None:
    """Pick the script that trains a model with these tensors' names, or else the model's file."""
    mentions = {
        file: {name for name in names if _has_word(text, name)} for file, text in texts.items()
    }
    if len(set[str]().union(*mentions.values())) <= LEAST_SHARE_OF_NAMES * len(names):
        return None

    def merit(file: Path) -> tuple[float, ...]:
        text = texts[file]
        imported = set(
            re.findall(r"\w+", " ".join(re.findall(r"(?m)^\s*(?:from|import) .*", text)))
        )
        reached = mentions[file].union(*(m for f, m in mentions.items() if f.stem in imported))
        is_script = file.suffix == ".ipynb" or bool(IS_RUN.search(text))
        trains = is_script and bool(TRAINS.search(text) or "train" in file.stem)
        saves_it = bool(weights and weights.name in text)
        hints = (
            2 * saves_it + ("train" in file.stem) - 2 * bool(NO_TRAINING_SCRIPT.search(file.stem))
        )
        return trains + 2 * len(reached) / len(names) + hints / 4, -len(file.parts)

    return max(texts, key=merit)


def _has_word(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"{word}(?<!\w{word})\b", text))
