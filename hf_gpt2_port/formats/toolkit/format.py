"""A format is a declaration: its tables, and whatever about its trainer differs from the usual."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from hf_gpt2_port.formats.toolkit.accounting import import_tensors
from hf_gpt2_port.formats.toolkit.export import Export
from hf_gpt2_port.formats.toolkit.layout import Layout
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.formats.toolkit.training import saved_training
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.model.training import Training
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE, Vocabulary


def if_gpt2_rows(source: Source, rows: int) -> bool:
    """Assume GPT-2's tokenizer for a vocabulary of exactly its size."""
    return rows == GPT2_VOCAB_SIZE


def if_rounded_rows(source: Source, rows: int) -> bool:
    """Assume GPT-2's tokenizer also for its size rounded up to a multiple of 64, for speed."""
    return rows in (GPT2_VOCAB_SIZE, gpt2_rows(64))


def never(source: Source, rows: int) -> bool:
    """Never assume GPT-2's tokenizer, for a trainer that always makes its own."""
    return False


def gpt2_rows(multiple: int) -> int:
    """Return the size of GPT-2's vocabulary, rounded up to a multiple."""
    return math.ceil(GPT2_VOCAB_SIZE / multiple) * multiple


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
    """One trainer's checkpoints. docs/adding-a-format.md explains each field."""

    name: str
    layouts: Sequence[Layout]
    _: KW_ONLY
    activation: str = "gelu_new"
    # Whether an absent head is damage, and not a sign that it is tied to the embedding.
    needs_head: bool = False
    # The settings that the trainer saves. Shared code applies them after reading.
    records: Callable[[Source], Sequence[Record]] = lambda source: ()
    # The keys of the model's own settings, for those that turn up anywhere else.
    schema: Schema = field(default_factory=Schema)
    tokenizer: Callable[[Source, Draft], Vocabulary | None] = lambda source, draft: None
    assumes_gpt2_tokenizer: Callable[[Source, int], bool] = if_gpt2_rows
    run_files: RunFiles | None = None
    # The step and the losses, and the data on which one of those can be measured again.
    training: Callable[[Source, Draft], Training] = lambda source, draft: saved_training(source)
    # If the trainer's activation is a module: the classes of its own that compute the usual one.
    activation_classes: Sequence[str] | None = None
    # False if `read` changes values before the layout sees them, which an adapter would miss.
    takes_lora: bool = True
    # For what the tables cannot say, in place of "a layout fits" and of `read_tables`.
    claims: Callable[[Source], bool] | None = None
    read: Callable[[Source], Draft] | None = None
    # The FILE:EXPRESSION that would build this model in the trainer's code, for a message.
    expression: Callable[[Source], str | None] = lambda source: None
    export: Export | None = None
    # Set on a plugin's format: the package that it came from.
    package: str | None = None

    def recognises(self, source: Source) -> bool:
        """Tell, from its contents alone, whether a source is in this format."""
        return self.claims(source) if self.claims else source.fits(self.layouts)

    def read_tables(self, source: Source) -> Draft:
        """Read a source with the layouts and the usual activation, and nothing else."""
        draft = import_tensors(source.origin, source.tensors, self.layouts, self.needs_head)
        return draft.with_settings(activation_function=self.activation)

    def draft(self, source: Source) -> Draft:
        """Read a source that is in this format."""
        draft = (self.read or self.read_tables)(source)
        implied = self.assumes_gpt2_tokenizer(source, draft.sizes.vocab_size)
        return replace(draft, format=self.name, implies_gpt2_tokenizer=implied)
