"""`inspect`: what a checkpoint is, and what `convert` would need to be told."""

from typing import Unpack

from hf_gpt2_port.operations.pipeline import resolve
from hf_gpt2_port.operations.session import Session, reading
from hf_gpt2_port.options import AnySource, ReadOptions
from hf_gpt2_port.plumbing.arguments import checked
from hf_gpt2_port.report import Report
from hf_gpt2_port.transforms.classifiers import padding_questions


@checked
def inspect(source: AnySource, **options: Unpack[ReadOptions]) -> Report:
    """Describe a source, and write nothing. `needs` has the flags that `convert` would ask for."""
    with reading(source, options) as session:
        return _describe(session)


def _describe(session: Session) -> Report:
    draft = resolve(session.read(), session)
    if (padded := draft.default_padding) > draft.sizes.vocab_size:
        note = f"convert pads the vocabulary to {padded:,} rows, unless given --no-pad-vocab"
        draft = draft.noting("limits", note)
    questions = {**padding_questions(draft), **draft.questions}
    needs = {flag: session.files.as_given(question) for flag, question in questions.items()}
    return session.report(draft, needs=needs, verification=draft.measured)
