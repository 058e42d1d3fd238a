"""What we tell the search for a user's tokenizer, and what a script's run tells us back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_gpt2_port.errors import MissingSettingError, UsageError
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.plumbing.paths import user_path
from hf_gpt2_port.tokenization.windows import pieces_of_text

PIECES, PIECE_BYTES = 40, 160


@dataclass(frozen=True)
class Wanted:
    """What is known of the tokenizer that we are looking for."""

    rows: int  # of the model
    split_pattern: str | None = None
    texts: list[str] = field(default_factory=list)  # pieces of the user's --text


@dataclass(frozen=True)
class ScriptsTokenizer:
    """What a script has shown of its tokenizer."""

    vocabulary: Vocabulary | None = None
    question: str = ""
    # Whether a tokenizer that was saved with the weights answers the question.
    yields_to_files: bool = False
    notices: list[str] = field(default_factory=list)
    was_sought: bool = True

    def required(self, given: object) -> Vocabulary:
        """Return the tokenizer of the file that the user has `given`, or say why there is none."""
        if self.question:
            raise MissingSettingError(self.question)
        if self.vocabulary is None:
            raise UsageError(
                "\n  ".join(
                    [f"No tokenizer that fits the model was found in {given}.", *self.notices]
                ),
                f"Add the expression that gives it, as in --tokenizer '{given}:tokenizer'.",
            )
        return self.vocabulary


NOT_SOUGHT = ScriptsTokenizer(was_sought=False)


def wanted_for(options: Mapping[str, Any], rows: int) -> Wanted:
    """Collect what the options say about the tokenizer of a model with so many rows."""
    path = user_path(options["text"]) if options.get("text") else None
    texts = pieces_of_text(path, PIECES, PIECE_BYTES) if path and path.is_file() else []
    return Wanted(rows, options.get("split_pattern"), texts)
