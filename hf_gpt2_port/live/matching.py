"""Find the settings with which stock GPT-2 computes what a module does, or refuse it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_gpt2_port import reference
from hf_gpt2_port.activations import ACTIVATIONS
from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.live.running import run_module
from hf_gpt2_port.options import ReadOptions
from hf_gpt2_port.transforms.folds import fold
from hf_gpt2_port.transforms.heads import divisors, unknown_head_count

# Of the largest output. Both sides run in float64, but a module's constants may be float32.
RELATIVE_TOLERANCE = 1e-6
ROUNDS = 3
SETTINGS: dict[str, list[Any]] = {
    "activation_function": list(ACTIVATIONS),
    "scale_attn_weights": [True, False],
    "scale_attn_by_inverse_layer_idx": [False, True],
    "layer_norm_epsilon": [1e-5, 1e-6, 1e-12],
}


@dataclass(frozen=True)
class Sample:
    """An input, and what the module returns for its last positions."""

    ids: Tensor
    kind: str
    output: Tensor

    @property
    def tolerance(self) -> float:
        return RELATIVE_TOLERANCE * max(1.0, self.output.abs().max().item())

    def predicted(self, checkpoint: Checkpoint) -> Tensor:
        run = reference.logits if self.kind == "logits" else reference.hidden_states
        return run(fold(_in_float64(checkpoint)), self.ids, torch.float64)[
            :, -self.output.shape[1] :
        ]

    def error(self, checkpoint: Checkpoint) -> float:
        predicted = self.predicted(checkpoint)
        if predicted.shape != self.output.shape:
            return math.inf
        return (predicted - self.output).abs().nan_to_num(math.inf).max().item()


@dataclass(frozen=True)
class Match:
    checkpoint: Checkpoint
    samples: list[Sample]
    error: float


def match_module(module: nn.Module, checkpoint: Checkpoint, options: ReadOptions) -> Match:
    """What the module's attributes suggest is only the first guess. The user's options are kept."""
    samples = _samples(module, checkpoint)
    first, count_known = samples[0], checkpoint.settings.n_head is not None
    counts = divisors(checkpoint.sizes.n_embd)
    choices: dict[str, list[Any]] = {} if options.get("n_head") else {"n_head": counts}
    choices |= SETTINGS
    if options.get("activation"):
        del choices["activation_function"]
    fit_scale = bool(checkpoint.lora) and checkpoint.lora_scale is None
    best = checkpoint if count_known else checkpoint.with_settings(n_head=1)
    best = replace(best, lora_scale=1.0) if fit_scale else best

    for _ in range(ROUNDS):
        best = _with_fitted_scale(best, first) if fit_scale else best
        for name, values in choices.items():
            # The two GELU forms can both be within tolerance, so the closer one is always sought.
            if name == "activation_function" or first.error(best) > first.tolerance:
                trials = [best, *(best.with_settings(**{name: value}) for value in values)]
                best = min(trials, key=first.error)
        if first.error(best) <= first.tolerance:
            break

    errors = [sample.error(best) for sample in samples]
    if any(error > sample.tolerance for error, sample in zip(errors, samples, strict=True)):
        raise CheckpointError(
            f"The module has the tensors of {checkpoint.format}, but does not compute what GPT-2 "
            f"does: with the closest settings its outputs still differ by {max(errors):.2g}. Look "
            "for a changed attention scale, mask, norm or activation, or an option that is wrong."
        )
    if not count_known:
        rivals = [best.with_settings(n_head=n) for n in counts if n != best.settings.n_head]
        if any(first.error(rival) <= first.tolerance for rival in rivals):
            raise unknown_head_count(checkpoint)
    note = "confirmed the settings by running the module"
    return Match(
        replace(best, is_activation_assumed=False).noting("steps", note), samples, max(errors)
    )


def _samples(module: nn.Module, checkpoint: Checkpoint) -> list[Sample]:
    """Run a short input, and one that fills the context, where a window would show."""
    padding = checkpoint.config.get("pad_token_id", -1)  # where a classifier would stop reading

    def sample(ids: Tensor) -> Sample:
        ids = ids.where(ids != padding, (ids + 1) % checkpoint.sizes.vocab_size)
        return Sample(ids, *run_module(module, ids))

    short = reference.repeated_ids(checkpoint)
    length = checkpoint.sizes.n_positions
    samples = [sample(short), sample(reference.random_ids(checkpoint, length, seed=1))]
    if samples[0].output.shape[1] < short.shape[1]:  # nanoGPT returns only the last position
        samples += [sample(short[:, :end]) for end in (1, 2, 5, 11) if end < short.shape[1]]
    return samples


def _with_fitted_scale(checkpoint: Checkpoint, sample: Sample) -> Checkpoint:
    """The best of the usual LoRA scales, refined by Gauss-Newton steps."""

    def at(scale: float) -> Checkpoint:
        return replace(checkpoint, lora_scale=scale)

    def error(scale: float) -> float:
        return sample.error(at(scale))

    scale = usual = min([1.0, *(2.0**power for power in range(-4, 9))], key=error)
    for _ in range(12):
        if not sample.tolerance / 1000 < error(scale) < math.inf:
            break
        here, step = sample.predicted(at(scale)), 1e-6
        slope = (sample.predicted(at(scale + step)) - here) / step
        scale += ((slope * (sample.output - here)).sum() / slope.square().sum()).nan_to_num().item()
    return at(
        min(
            [usual, float(f"{scale:.6g}"), scale],
            key=lambda s: max(error(s), sample.tolerance / 10),
        )
    )


def _in_float64(checkpoint: Checkpoint) -> Checkpoint:
    """So that folding does not round."""
    if not checkpoint.lora and not checkpoint.unfolded:
        return checkpoint
    return checkpoint.with_tensors({n: t.to(torch.float64) for n, t in checkpoint.tensors.items()})
