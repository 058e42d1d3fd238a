"""Every check of a folder against a Checkpoint, with all the differences reported at once."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GPT2Config

from hf_gpt2_port.errors import parsing
from hf_gpt2_port.hf_folder.stock_model import Model
from hf_gpt2_port.model import probes
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.model.tensors import LazyTensor, dtype_name
from hf_gpt2_port.transforms.padding import LARGEST_LEAK, has_mean_padding, inert_tail
from hf_gpt2_port.verification import outputs
from hf_gpt2_port.verification.settings import (
    compare_settings,
    compare_special_ids,
    foreign_attention,
    ids_outside,
)
from hf_gpt2_port.verification.tensors import compare_tensors
from hf_gpt2_port.verification.tokenizer import (
    compare_tokenizer,
    decomposed_texts,
    examples_of,
    load_tokenizer,
    probe_texts,
)


@dataclass
class Findings:
    """What the checks of a folder found."""

    problems: list[str]
    measured: dict[str, float]
    # What the folder lacks, though the model in it is the right one.
    gaps: list[str] = field(default_factory=list)
    # Where its tokenizer differs on rare text alone, as that of most converters does.
    flaws: list[str] = field(default_factory=list)
    # As stock transformers reloaded them.
    model: Model | None = None
    tokenizer: Any | None = None


def load_config(folder: Path) -> GPT2Config:
    """Load a folder's config as stock transformers does."""
    with parsing(folder / "config.json", "a config that transformers can load"):
        return GPT2Config.from_pretrained(folder)


def check_folder(
    checkpoint: Checkpoint,
    folder: Path,
    stored: Mapping[str, LazyTensor],
    *,
    exact: Checkpoint | None = None,
    every_token: bool = False,
) -> Findings:
    """Compare a folder's tensors, settings, outputs, padding and tokenizer with a Checkpoint.

    With `exact`, the model before any cast and padding, it also measures what the cast costs.
    """
    expected = probes.expect(checkpoint, exact)
    config, generation = load_config(folder), _load_generation_config(folder)
    problems = compare_tensors(checkpoint, stored) + compare_settings(checkpoint, config)
    problems += foreign_attention(json.loads((folder / "config.json").read_bytes()))
    findings = Findings(problems, {"tensors_compared": len(checkpoint.tensors)})
    if not findings.problems:  # otherwise it is known to differ, and may not even load
        findings.model = outputs.reload_model(checkpoint, folder, stored)
        found = outputs.model_logits(findings.model, expected.ids)
        as_stored = checkpoint.with_tensors(stored)
        _compare_outputs(findings, as_stored, expected, found)
        _check_plain_load(findings, as_stored, config, expected)
    if checkpoint.added_rows and not checkpoint.is_classifier:
        _check_padding(findings, checkpoint, expected.logits, generation)
    findings.tokenizer = load_tokenizer(folder)
    _check_tokenizer(findings, checkpoint, every_token)
    configs = {"config.json": config, "generation_config.json": generation}
    findings.problems += compare_special_ids(checkpoint, configs, findings.tokenizer)
    findings.gaps += ids_outside(configs, config.vocab_size)
    if expected.cast_error is not None:
        findings.measured["cast_error"] = expected.cast_error
    return findings


def _load_generation_config(folder: Path) -> GenerationConfig | None:
    path = folder / "generation_config.json"
    with parsing(path, "a generation config that transformers can load"):
        return GenerationConfig.from_pretrained(folder) if path.is_file() else None


def _compare_outputs(
    findings: Findings, checkpoint: Checkpoint, expected: probes.Expected, found: Tensor
) -> None:
    # An inert row can be so large that float32 computes its logit only roughly. So those rows take
    # part in the softmax, but are themselves judged by having no probability.
    columns = found.shape[-1] - inert_tail(checkpoint, torch.float32)
    error = probes.largest_difference(checkpoint, found, expected.logits, slice(columns))
    findings.measured["log_prob_error"] = error
    if not found.softmax(-1)[..., columns:].sum(-1).max() <= LARGEST_LEAK:
        findings.problems.append("in stock transformers, the inert padding takes probability")
    if error > outputs.TOLERANCE:
        findings.problems.append(
            f"stock transformers' log-probabilities differ from the reference pass's by "
            f"{error:.2g}, and {outputs.TOLERANCE} is allowed"
        )
    if not checkpoint.is_classifier:
        loss = probes.copy_loss(probes.second_copy(found), expected.ids)
        findings.measured |= {} if loss is None else {"copy_loss": loss}


def _check_plain_load(
    findings: Findings, checkpoint: Checkpoint, config: GPT2Config, expected: probes.Expected
) -> None:
    """Run the model in the half precision that from_pretrained gives it by default, if it does."""
    assert findings.model
    dtype = config.dtype or next(iter(checkpoint.tensors.values())).dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return
    found, name = outputs.plain_logits(findings.model, expected.ids, dtype), dtype_name(dtype)
    columns = slice(checkpoint.trained_rows) if not checkpoint.is_classifier else slice(None)
    error = probes.largest_difference(checkpoint, found, expected.logits, columns)
    if not math.isfinite(error):
        findings.problems.append(
            f"a plain from_pretrained runs it in {name}, where it overflows; "
            "convert with --dtype float32"
        )
    elif any(tensor.dtype != dtype for tensor in checkpoint.tensors.values()):
        findings.problems.append(
            f"config.json says {name}, so a plain from_pretrained rounds the "
            f"{dtype_name(checkpoint.dtype)} weights, which moves log-probabilities by {error:.2g}"
        )
    else:
        findings.measured["plain_load_error"] = error


def _check_padding(
    findings: Findings, checkpoint: Checkpoint, logits: Tensor, generation: GenerationConfig | None
) -> None:
    """Check the padding's share on the reference logits, where no other fault can hide it."""
    share = logits.softmax(-1)[..., checkpoint.trained_rows :].sum(-1).max().item()
    findings.measured["padding_probability"] = share
    padding = range(checkpoint.trained_rows, checkpoint.sizes.vocab_size)
    suppressed = set(generation.suppress_tokens or ()) if generation else set()
    if not share <= LARGEST_LEAK and not (
        suppressed >= set(padding) and has_mean_padding(checkpoint)
    ):
        rows = checkpoint.tensors[checkpoint.head_name].load()[padding.start :]
        kind = "rows" if rows.any() else "rows of zeros"
        findings.problems.append(
            f"the padding ({len(padding):,} {kind}) takes up to {100 * share:.3g}% of the "
            "probability"
        )


def _check_tokenizer(findings: Findings, checkpoint: Checkpoint, every_token: bool) -> None:
    vocabulary, tokenizer = checkpoint.vocabulary, findings.tokenizer
    rows = checkpoint.sizes.vocab_size
    if tokenizer is not None and len(tokenizer) > rows:
        findings.problems.append(f"the tokenizer has {len(tokenizer):,} tokens for {rows:,} rows")
    if vocabulary is None:
        return
    if tokenizer is not None:
        length, examples, decomposed = checkpoint.padded_length, vocabulary.examples, []
        if not examples:
            texts = probe_texts(vocabulary, every_token=every_token)
            examples = examples_of(vocabulary, texts)
            decomposed = examples_of(vocabulary, decomposed_texts(vocabulary, texts))
        findings.problems += compare_tokenizer(vocabulary, tokenizer, examples, length)
        findings.flaws += compare_tokenizer(vocabulary, tokenizer, decomposed, length)
        passed = [*examples, *([] if findings.flaws else decomposed)]
        findings.measured["tokenizer_texts"] = len(passed)
    else:
        findings.gaps.append(
            f"there is no tokenizer, though the checkpoint has {vocabulary.origin}"
        )
