"""`score`: a model's loss on the user's own text or tokens."""

from dataclasses import dataclass
from typing import Unpack

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.operations.pipeline import prepare
from hf_gpt2_port.operations.session import Session, reading
from hf_gpt2_port.options import AnySource, ScoreOptions
from hf_gpt2_port.plumbing.arguments import checked
from hf_gpt2_port.report import Result, loss_in_words, table, training_in_words
from hf_gpt2_port.verification.users_data import data_path, with_loss_on_data


@dataclass(frozen=True, repr=False)
class Score(Result):
    """A model's loss on a file, in nats for each of the `tokens` that it predicted."""

    source: str
    loss: float
    perplexity: float
    tokens: int
    loss_error: float | None  # the standard error, if the file was sampled
    window: int
    training: dict[str, float]
    assumptions: list[str]
    notices: list[str]

    def __str__(self) -> str:
        more = "" if self.loss_error is None else "; --max-tokens takes more"
        return table(
            {
                "Model": [self.source],
                "Trained": training_in_words(self.training),
                "Assumed": self.assumptions,
                "Note": self.notices,
                "Windows": [f"up to {self.window:,} tokens, with no overlap{more}"],
                "Score": [loss_in_words(self.to_dict())],
            }
        )


@checked
def score(source: AnySource, **options: Unpack[ScoreOptions]) -> Score:
    """Measure the loss on the file `text` or `tokens`. docs/loss.md gives the windows."""
    if data_path(options) is None:
        raise UsageError("There is nothing to measure the loss on. Pass --text or --tokens a file.")
    with reading(source, options) as session:
        return _measure(session, options)


def _measure(session: Session, options: ScoreOptions) -> Score:
    has_text = options.get("text") is not None
    checkpoint = prepare(session, needs_tokenizer=has_text, may_be_refuted=True).checkpoint
    checkpoint = with_loss_on_data(checkpoint, options, session.files.scratch)
    measured, notes = checkpoint.losses, checkpoint.notes
    return Score(
        session.files.as_given(checkpoint.origin),
        measured["loss"],
        measured["perplexity"],
        int(measured["tokens"]),
        measured.get("loss_error"),
        window=checkpoint.sizes.n_positions,
        training=dict(checkpoint.training.recorded),
        assumptions=list(notes.assumptions),
        notices=list(map(session.files.as_given, notes.notices)),
    )
