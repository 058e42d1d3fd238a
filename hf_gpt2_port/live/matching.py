"""Find the settings with which stock GPT-2 computes what a module does, or refuse it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.live.running import run_module
from hf_gpt2_port.model import probes, reference
from hf_gpt2_port.model.activations import ACTIVATIONS
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import ReadOptions
from hf_gpt2_port.transforms.folds import fold
from hf_gpt2_port.transforms.head_count import asking_for_head_count, divisors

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
        """The largest error that is only rounding."""
        return RELATIVE_TOLERANCE * max(1.0, self.output.abs().max().item())

    def predicted(self, draft: Draft) -> Tensor:
        """Compute the same output with the reference pass."""
        run = reference.logits if self.kind == "logits" else reference.hidden_states
        checkpoint = fold(_in_float64(draft)).trial(draft.n_head)
        return run(checkpoint, self.ids, torch.float64)[:, -self.output.shape[1] :]

    def error(self, draft: Draft) -> float:
        """Return how far the reference pass is from the module's output."""
        predicted = self.predicted(draft)
        if predicted.shape != self.output.shape:
            return math.inf
        return (predicted - self.output).abs().nan_to_num(math.inf).max().item()


@dataclass(frozen=True)
class Match:
    """What a module was run on, and how far the reference pass is from it."""

    samples: list[Sample]
    error: float


def match_module(module: nn.Module, draft: Draft, options: ReadOptions) -> tuple[Draft, Match]:
    """Find the settings that reproduce the module, starting from what its attributes suggest.

    A setting that the user gave is kept.
    """
    samples = _samples(module, draft)
    first, count_known = samples[0], draft.n_head is not None
    counts = divisors(draft.sizes.n_embd)
    choices: dict[str, list[Any]] = {} if options.get("n_head") else {"n_head": counts}
    choices |= SETTINGS
    if options.get("activation"):
        del choices["activation_function"]
    fit_scale = draft.has_lora and draft.lora_scale is None
    best = draft if count_known else replace(draft, n_head=1)
    best = replace(best, lora_scale=1.0) if fit_scale else best

    for _ in range(ROUNDS):
        best = _with_fitted_scale(best, first) if fit_scale else best
        for name, values in choices.items():
            # The two GELU forms can both be within tolerance, so the closer one is always sought.
            if name == "activation_function" or first.error(best) > first.tolerance:
                trials = [best, *(_with(best, name, value) for value in values)]
                best = min(trials, key=first.error)
        if first.error(best) <= first.tolerance:
            break

    errors = [sample.error(best) for sample in samples]
    if any(error > sample.tolerance for error, sample in zip(errors, samples, strict=True)):
        raise CheckpointError(
            f"The module has the tensors of {draft.format}, but does not compute what GPT-2 "
            f"does: with the closest settings its outputs still differ by {max(errors):.2g}. Look "
            "for a changed attention scale, mask, norm or activation, or an option that is wrong."
        )
    rivals = (replace(best, n_head=n) for n in counts if n != best.n_head and not count_known)
    if any(first.error(rival) <= first.tolerance for rival in rivals):
        best = asking_for_head_count(draft)
    else:
        note = "confirmed the settings by running the module"
        best = replace(best, is_activation_assumed=False).noting("steps", note)
    return best, Match(samples, max(errors))


def _with(draft: Draft, name: str, value: Any) -> Draft:
    return (
        replace(draft, n_head=value) if name == "n_head" else draft.with_settings(**{name: value})
    )


def _samples(module: nn.Module, draft: Draft) -> list[Sample]:
    """Run a short input, and one that fills the context, where a window would show."""
    padding = draft.config.get("pad_token_id", -1)  # where a classifier would stop reading

    def sample(ids: Tensor) -> Sample:
        ids = ids.where(ids != padding, (ids + 1) % draft.sizes.vocab_size)
        return Sample(ids, *run_module(module, ids))

    short = probes.repeated_ids(draft)
    length = draft.sizes.n_positions
    samples = [sample(short), sample(probes.random_ids(draft, length, seed=1))]
    if samples[0].output.shape[1] < short.shape[1]:  # nanoGPT returns only the last position
        samples += [sample(short[:, :end]) for end in (1, 2, 5, 11) if end < short.shape[1]]
    return samples


def _with_fitted_scale(draft: Draft, sample: Sample) -> Draft:
    """Set the best of the usual LoRA scales, refined by Gauss-Newton steps."""

    def at(scale: float) -> Draft:
        return replace(draft, lora_scale=scale)

    def error(scale: float) -> float:
        return sample.error(at(scale))

    scale = usual = min([1.0, *(2.0**power for power in range(-4, 9))], key=error)
    for _ in range(12):
        if not sample.tolerance / 1000 < error(scale) < math.inf:
            break
        here, step = sample.predicted(at(scale)), 1e-6
        slope = (sample.predicted(at(scale + step)) - here) / step
        scale += ((slope * (sample.output - here)).sum() / slope.square().sum()).nan_to_num().item()
    simplest_first = [usual, float(f"{scale:.6g}"), scale]
    return at(min(simplest_first, key=lambda each: max(error(each), sample.tolerance / 10)))


def _in_float64(draft: Draft) -> Draft:
    """Widen a draft that has tensors to fold, so that folding does not round."""
    if not draft.unfolded:
        return draft
    return draft.with_tensors({n: t.to(torch.float64) for n, t in draft.tensors.items()})
