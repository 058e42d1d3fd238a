"""The model card. It states what was found and measured, and nothing that we were not told."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.hf_folder.metadata import Card
from hf_gpt2_port.hf_folder.names import CARD
from hf_gpt2_port.hf_folder.usage import usage
from hf_gpt2_port.model.activations import GELU_FORMS, canonical
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.options import CardOptions, texts
from hf_gpt2_port.plumbing.arguments import flag_name
from hf_gpt2_port.plumbing.paths import user_path
from hf_gpt2_port.report import (
    TRACED,
    Report,
    checks_in_words,
    model_in_words,
    tokenizer_in_words,
    training_in_words,
)

TAGS = ["gpt2", "hf-gpt2-port"]
START, END = "<!-- hf-gpt2-port: start -->", "<!-- hf-gpt2-port: end -->"
VERIFIED = "### What was verified"
WHERE = 'model_id = "."  # this folder, or its name on the Hub'
HEADINGS = {
    "steps": "What the conversion did",
    "dropped": "What it left out",
    "assumptions": "What it assumed",
    "limits": "What to know",
}


def starting_card(options: CardOptions, scratch: Path) -> Card:
    """Return the user's card, or a blank one, with the metadata that the options give."""
    text = "# GPT-2\n"
    if given_card := options.get("card"):
        path = user_path(given_card)
        if not path.is_file():
            raise UsageError(f"{path} is not a file. Pass --card a Markdown file.")
        text = SourceFiles(scratch).text(path)
    # The Hub knows its licences and languages in lower case only.
    languages = (code for each in texts(options.get("language")) for code in each.split(","))
    given = {
        "license": (licence := options.get("license")) and licence.lower(),
        "language": [code.strip().lower() for code in languages],
        "base_model": options.get("base_model"),
    }
    for key, value in given.items():
        if not all(re.fullmatch(r"\w[\w./+-]*", word) for word in texts(value)):
            raise UsageError(
                f"{flag_name(key)} must be an identifier as the Hub uses them, such as "
                "mit, de or openai-community/gpt2."
            )
    try:
        card = Card.parse(text).with_entries({key: value for key, value in given.items() if value})
        tags = list(dict.fromkeys([*card.words("tags"), *TAGS]))
        card = card.with_entries({"tags": tags, "library_name": "transformers"})
        return Card.parse(str(card))  # what was replaced may have held an anchor
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:160]
        raise UsageError(f"The metadata at the top of {given_card} is not valid: {cause}") from None


def write_card(card: Card, checkpoint: Checkpoint, report: Report, folder: Path) -> None:
    """Write the folder's card: the user's own text, then our section on the conversion."""
    card = card.with_entries({"pipeline_tag": report.model["task"]})
    # A card that we wrote before may come back as the user's own.
    own = re.sub(rf"{START}.*?{END}", "", card.text, flags=re.DOTALL).strip()
    card = replace(card, text=f"\n{own}\n\n{START}\n\n{_section(checkpoint, report)}\n\n{END}\n")
    (folder / CARD).write_text(str(card), encoding="utf-8", newline="\n")


def without_our_claims(card: bytes, where: object) -> bytes:
    """Return a card with the user's own part alone. Bytes, since that part is left as it is."""
    card, sections = re.subn(rf"{START}.*?{END}".encode(), b"", card, flags=re.DOTALL)
    if not sections and VERIFIED.encode() in card and TAGS[-1].encode() in card:
        raise UsageError(
            f"{where} describes a conversion that these files no longer match, and its start and "
            "end marks are gone. Delete that part of it."
        )
    return re.sub(rf"(?m)^- {TAGS[-1]}\r?\n".encode(), b"", card)


def _section(checkpoint: Checkpoint, report: Report) -> str:
    example = f"{WHERE}\n{usage(checkpoint, 'model_id')}"
    files = [
        f"{file['name']}: {file['bytes']:,} bytes, SHA-256 {file['sha256']}"
        for file in report.source_files
    ]
    origin = "these files" if files else "a module in memory"
    how = "by running the model" if report.format == TRACED else f"in the `{report.format}` format"
    parts = [
        f"## Use\n\n````python\n{example}\n````",
        _gguf(checkpoint),
        "## Architecture",
        _bullets(
            [*model_in_words(report.model), f"tokenizer: {tokenizer_in_words(report.tokenizer)}"]
        ),
        *(
            f"## Training\n\n{_as_text(f'As the trainer recorded: {line}.')}"
            for line in training_in_words(report.training)
        ),
        "## Conversion",
        f"hf-gpt2-port converted the weights from {origin}, {how}.",
        _bullets(files),
        *(
            f"### {title}\n\n{_bullets(lines)}"
            for key, title in HEADINGS.items()
            if (lines := getattr(report, key))
        ),
        f"{VERIFIED}\n\n{_bullets(checks_in_words(report.verification, report.tokenizer))}",
        "The comparison with the module's own forward pass also covers the mapping of its tensors."
        if "module_error" in report.verification
        else "These checks prove the writing. Both sides of them share the table that maps the "
        "trainer's tensors, and the trainer's own code was not run on this checkpoint.",
    ]
    return "\n\n".join(filter(None, parts))


def _gguf(checkpoint: Checkpoint) -> str:
    sizes, settings, vocabulary = checkpoint.sizes, checkpoint.settings, checkpoint.vocabulary
    gpt2s = vocabulary if vocabulary and vocabulary.is_gpt2 else None
    obstacles = {
        "it is a classifier": checkpoint.is_classifier,
        "it does not come with GPT-2's vocabulary": gpt2s is None,
        "its tokenizer splits or frames a text otherwise than GPT-2's": bool(
            gpt2s and not _encodes_as_gpt2(gpt2s)
        ),
        "its MLP is not four times its width": sizes.n_inner != 4 * sizes.n_embd,
        "its activation is not a GELU": canonical(settings.activation_function) not in GELU_FORMS,
        "its attention is scaled differently": not settings.has_usual_attention_scale,
    }
    if reasons := [reason for reason, holds in obstacles.items() if holds]:
        return f"llama.cpp cannot run this model as GGUF: {reasons[0]}."
    return "llama.cpp's `convert_hf_to_gguf.py` can turn this folder into GGUF."


def _encodes_as_gpt2(vocabulary: Vocabulary) -> bool:
    """Tell whether ordinary text gets GPT-2's ids, by which llama.cpp recognises a tokenizer."""
    added = (token["content"] for token in vocabulary.spec["added_tokens"])
    is_plain = vocabulary.encode("a") == [vocabulary.ids["a"]]
    return is_plain and all(re.fullmatch(r"<.+>|\[.+\]", token) for token in added)


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_as_text(line)}" for line in lines)


def _as_text(line: str) -> str:
    """Escape a line, so that file names, keys and labels cannot become markup."""
    flat = "".join(character if character.isprintable() else " " for character in line).strip()
    return re.sub(
        r"[\\`*_\[\]<>&|~$!#@]|:(?=/)|^[-+=]|(?<=www)\.|(?<=^\d)[.)](?= )", r"\\\g<0>", flat
    )
