"""What an operation found, did and measured: as data for programs, and in words for people."""

import textwrap
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

WIDTH = 100
TRACED = "traced"  # the format of a model that was read with no use of its names
# The fields that conversion.json keeps, and that are published with the model.
RECORDED = (
    *("format", "model", "tokenizer", "steps", "dropped", "assumptions", "limits"),
    *("source_files", "verification", "exported_to", "answers", "training"),
)
# These may hold local paths or the user's text, so only the caller gets them.
LOCAL = ("source", "output", "files", "usage", "sample", "needs", "notices", "url")
CHECKS = {
    "tensors_compared": "all {} stored tensors equal the source's bit for bit, after those steps",
    "log_prob_error": "stock transformers is within {:.1e} of a reference forward pass",
    "module_error": "the module's own forward pass is within {:.1e} of that reference, in float64",
    "module_log_prob_error": "stock transformers is within {:.1e} of the module's own forward pass",
    "padding_probability": "the padding takes at most {:.1e} of the probability",
    "tokenizer_texts": "on {:,} texts, AutoTokenizer {tokenizer_check}",
    "cast_error": "the cast moves log-probabilities by up to {:.1e}",
    "plain_load_error": "run in half precision, as a plain load does, it moves by up to {:.1e}",
    "gelu_error": "the trainer's other GELU form moves log-probabilities by up to {:.1e}",
    "validation_loss": (
        "validation loss {:.3f} on {validation_tokens:,} tokens, against the trainer's "
        "{recorded_loss:.3f} (noise {validation_noise:.3f})"
    ),
    "arrangements_tried": "none of {} other arrangements of attention's weights is clearly better",
}

# By what the tokenizer's ids were compared with.
TOKENIZER_CHECKS = {
    "code": "gives the same ids as the tokenizer's own code",
    "library": "gives the same ids as the library that the tokenizer is from",
    None: "follows the tokenizer's files; no code or library was there to compare its ids with",
}
NO_TOKENIZER = (
    "The folder has NO TOKENIZER, so the model cannot read or write text yet. Convert again with "
    "--tokenizer, and name the tokenizer's file or its code (FILE:EXPRESSION). --model also "
    "finds the tokenizer of a training script that has an encode function or a table of tokens."
)


class Result:
    """What an operation returns: a dataclass that shows as its summary, in a notebook too."""

    def to_dict(self) -> dict[str, Any]:
        """Return what --json prints."""
        return asdict(self)  # type: ignore[call-overload, no-any-return]

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False)
class Report(Result):
    """What an operation returns. `str` gives the summary that the command prints."""

    format: str
    model: dict[str, Any]
    tokenizer: dict[str, Any] | None
    steps: list[str]
    dropped: list[str]
    assumptions: list[str]
    limits: list[str]
    source_files: list[dict[str, Any]] = field(default_factory=list)
    verification: dict[str, float] = field(default_factory=dict)
    exported_to: str | None = None
    # The options that settled what the source left open, for `verify` to read it the same way.
    answers: dict[str, Any] = field(default_factory=dict)
    # The step and the losses that the trainer recorded.
    training: dict[str, float] = field(default_factory=dict)
    source: str | None = None
    output: str | None = None
    files: list[str] = field(default_factory=list)
    usage: str | None = None
    sample: str | None = None
    needs: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    url: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return what --json prints."""
        return {name: deepcopy(getattr(self, name)) for name in (*RECORDED, *LOCAL)}

    def to_record(self) -> dict[str, Any]:
        """Return what conversion.json keeps."""
        return {name: getattr(self, name) for name in RECORDED}

    def __str__(self) -> str:
        names = dict.fromkeys(file["name"] for file in self.source_files)
        hint = "" if self.tokenizer else " of its own; --tokenizer adds one"
        is_wanted = self.output and not self.exported_to and "tokenizer" not in self.answers
        found = "a model of its own" if self.format == TRACED else self.format
        sections = {
            "MISSING": [NO_TOKENIZER] if is_wanted and not self.tokenizer else [],
            "Found": [f"{found} in {self.source}", *model_in_words(self.model)],
            "Trained": training_in_words(self.training),
            "Read": [", ".join(names)] if names else [],
            "Tokenizer": [tokenizer_in_words(self.tokenizer) + hint],
            "Did": self.steps,
            "Dropped": self.dropped,
            "Assumed": self.assumptions,
            "Measured": checks_in_words(self.verification, self.tokenizer),
            "Note": [*self.limits, *self.notices],
            "Needs": [f"{flag}: {' '.join(why.split())}" for flag, why in self.needs.items()],
            "Sample": [] if self.sample is None else self.sample.split("\n"),
            "Wrote": [self.output] if self.output else [],
            "Pushed": [self.url] if self.url else [],
        }
        return "\n\n".join(filter(None, [table(sections), self.usage]))


def tokenizer_in_words(tokenizer: Mapping[str, Any] | None) -> str:
    """Describe a report's `tokenizer` in one line."""
    return "{kind}, {tokens:,} tokens, from {origin}".format(**tokenizer) if tokenizer else "none"


def model_in_words(model: Mapping[str, Any]) -> list[str]:
    """Describe a report's `model` in two lines."""
    head = "tied head" if model["tied"] else "untied head"
    if model["task"] == "text-classification":
        head = "classifier" + (f" ({', '.join(model['labels'])})" if model["labels"] else "")
    return [
        f"{model['n_layer']} layers, {model['n_head'] or '?'} heads, width {model['n_embd']}, "
        f"context {model['n_positions']}, vocabulary {model['vocab_size']:,}",
        "{parameters:,} parameters, {dtype}, {activation_function}, ".format(**model) + head,
    ]


def checks_in_words(
    measured: Mapping[str, float], tokenizer: Mapping[str, Any] | None
) -> list[str]:
    """Describe each measurement in a report's `verification`, given its `tokenizer`."""
    values = {
        **measured,
        "tokenizer_check": TOKENIZER_CHECKS[(tokenizer or {}).get("compared_with")],
    }
    found = [
        text.format(measured[key], **values) for key, text in CHECKS.items() if key in measured
    ]
    return (
        [*found, f"on the data given, {loss_in_words(measured)}"] if "loss" in measured else found
    )


def loss_in_words(measured: Mapping[str, Any]) -> str:
    """Describe a loss, with its standard error if it is a sample's."""
    error = measured.get("loss_error")
    return (
        f"loss {measured['loss']:.4f}{f' +/- {error:.4f}' if error else ''}, "
        f"perplexity {measured['perplexity']:,.2f}, on {measured['tokens']:,} tokens"
        + ("" if error is None else " sampled evenly")
    )


def training_in_words(recorded: Mapping[str, float]) -> list[str]:
    """Describe a report's `training` in one line, or in none if nothing was recorded."""
    numbers = (f"{k} {n:.4f}" if "loss" in k else f"{k} {n:,}" for k, n in recorded.items())
    return [", ".join(numbers)] if recorded else []


def table(sections: Mapping[str, Sequence[str]]) -> str:
    """Lay out lines under their titles, wrapped for a terminal. Empty sections are left out."""
    rows = []
    for title, lines in sections.items():
        for number, line in enumerate(lines):
            label = f"{'' if number else title:<11}"
            wrapped = textwrap.wrap(
                line, WIDTH - 11, break_long_words=False, break_on_hyphens=False
            )
            rows.append((label + ("\n" + " " * 13).join(wrapped)).rstrip())
    return "\n".join(rows)
