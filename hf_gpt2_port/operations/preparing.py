"""The steps that all operations share, from an opened source to a finished Checkpoint."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_gpt2_port import progress
from hf_gpt2_port.background import Background
from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.containers.contents import torch_dtype
from hf_gpt2_port.errors import CheckpointError, MissingSettingError, PortError
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.live.matching import Match, match_module
from hf_gpt2_port.memory import reusing_memory
from hf_gpt2_port.options import ModelOptions, ReadOptions
from hf_gpt2_port.sources.addresses import local_path
from hf_gpt2_port.sources.reading import AnySource, noting_assumptions
from hf_gpt2_port.transforms.classifiers import with_classifier_options
from hf_gpt2_port.transforms.folds import fold
from hf_gpt2_port.transforms.heads import with_measured_head_count
from hf_gpt2_port.transforms.padding import with_padding
from hf_gpt2_port.transforms.values import require_finite, with_dtype


@dataclass(frozen=True)
class Resolved:
    """A checkpoint that stock GPT-2 can compute, in its own dtype and with its own rows."""

    checkpoint: Checkpoint
    match: Match | None  # if the source is a live module


@contextmanager
def source_files(
    options: ReadOptions, scratch: Path | None = None, background: Background | None = None
) -> Iterator[SourceFiles]:
    """Fails if the files are not intact when the block ends.

    `scratch` is the stage's, where there is an output.
    """
    with ExitStack() as stack:
        stack.enter_context(progress.showing(bool(options.get("progress"))))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(reusing_memory())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        folder = scratch or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="gpt2-port-"))
        )
        files = SourceFiles(folder, background)
        try:
            try:
                yield files
            except PortError:
                files.require_intact()  # if they are not, that is the real cause
                raise
            files.require_intact()
        except PortError as error:
            error.args = (files.as_given(str(error)),)
            raise
        except OSError as error:
            is_ours = scratch and (
                not error.filename or Path(error.filename).is_relative_to(scratch.parent)
            )
            if is_ours:  # trouble with the output, which its stage reports
                raise
            raise CheckpointError(
                f"Could not use {error.filename or 'the source'}: {error.strerror or error}. "
                "Check its permissions and the disk."
            ) from error


def named_inputs(source: AnySource, options: ReadOptions) -> list[Path]:
    return [path for address in (source, options.get("tokenizer")) if (path := local_path(address))]


def resolve(checkpoint: Checkpoint, source: AnySource, options: ReadOptions) -> Resolved:
    """Settle every setting, by running a module or by measuring, and fold what GPT-2 lacks."""
    match = None
    require_answers(without_what_a_run_settles(checkpoint, source))
    checkpoint = replace(checkpoint, questions={})
    if isinstance(source, nn.Module):
        require_finite(checkpoint)
        match = match_module(source, checkpoint, options)
        checkpoint = match.checkpoint
    folded = fold(noting_assumptions(checkpoint))
    require_finite(folded, wanted_dtype(options))
    if folded.settings.n_head is None:
        # Folding a classifier's bias shifts the hidden state, and spoils it for predicting tokens.
        probe = fold(replace(checkpoint, unfolded={})) if checkpoint.is_classifier else folded
        folded = with_measured_head_count(folded, probe)
    return Resolved(folded, match)


def without_what_a_run_settles(checkpoint: Checkpoint, source: AnySource) -> Checkpoint:
    """Close the questions about the arithmetic if the source is a module, which will be run."""
    is_live = isinstance(source, nn.Module)
    return checkpoint.answered("--activation", "--ignore-setting") if is_live else checkpoint


def require_answers(checkpoint: Checkpoint) -> None:
    """Raise all the open questions at once."""
    if checkpoint.questions:
        raise MissingSettingError("\n".join(checkpoint.questions.values()))


def finish(checkpoint: Checkpoint, options: ModelOptions) -> Checkpoint:
    """The cast comes first, so that the padding is inert for the weights as they are stored."""
    checkpoint = with_padding(
        with_dtype(checkpoint, wanted_dtype(options)), options.get("pad_vocab")
    )
    return with_classifier_options(checkpoint, options.get("labels"), options.get("padded_length"))


def wanted_dtype(options: Mapping[str, Any]) -> torch.dtype | None:
    dtype = options.get("dtype")
    return torch_dtype(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
