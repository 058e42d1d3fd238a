"""A layout is one table, which both import and export run on."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hf_gpt2_port.model.checkpoint import HEADS, Sizes
from hf_gpt2_port.model.tensors import LazyTensor, Tensors, join

BLOCK_MATRICES = r"\.c_(attn|proj|fc)\.weight$"
# The weights of a one-block model. Biases and heads are optional, so they identify nothing.
LANDMARKS = [name for name in Sizes(1, 1, 1, 1, 1).shapes() if name.endswith(".weight")]


@dataclass(frozen=True)
class Step:
    """A rearrangement with its inverse, for the Hugging Face names that `pattern` matches."""

    pattern: str
    to_hf: Callable[[LazyTensor], LazyTensor]
    to_native: Callable[[LazyTensor], LazyTensor] | None  # None if it needs the head count
    summary: str


@dataclass(frozen=True)
class Fit:
    """How well a layout explains a state dict, and under which prefix."""

    layout: "Layout"
    prefix: str
    matches: int
    # Every prefix under which the layout finds a model.
    models: tuple[str, ...]

    @property
    def is_good(self) -> bool:
        """Whether the layout finds a model: more than half the weights of a one-block GPT-2."""
        return self.prefix in self.models


@dataclass(frozen=True)
class Layout:
    """How a trainer spells and arranges each of Hugging Face's tensors."""

    # Regex renames from Hugging Face's names to the native ones, applied in order.
    # "{q,k,v}" in a result stands for three tensors, which Hugging Face keeps side by side.
    renames: Sequence[tuple[str, str]]
    steps: Sequence[Step] = ()
    # Native names that are no part of the model, and what they are.
    drops: Sequence[tuple[str, str]] = ()
    optional_qkv_bias: bool = False
    # The tensors that this trainer can have besides a head and its bias, and that a fold claims.
    extras: Sequence[str] = ()

    def native_names(self, name: str) -> list[str]:
        """Rename one of Hugging Face's tensors to the trainer's key, or keys."""
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        if parts := re.fullmatch(r"(.*)\{(.*)\}(.*)", name):
            return [parts[1] + part + parts[3] for part in parts[2].split(",")]
        return [name]

    def to_hf(self, name: str, parts: Sequence[LazyTensor]) -> LazyTensor:
        """Make Hugging Face's tensor from the trainer's, by the steps that apply to its name."""
        for step in self.steps_for(name):
            parts = [step.to_hf(part) for part in parts]
        return join(parts, -1)

    def to_native(self, tensors: Tensors) -> dict[str, LazyTensor]:
        """Rename, split and rearrange Hugging Face's tensors into the trainer's."""
        native = {}
        for name, tensor in tensors.items():
            names = self.native_names(name)
            length = tensor.shape[-1] // len(names)
            for position, native_name in enumerate(names):
                part = tensor.narrowed(-1, position * length, length)
                for step in reversed(self.steps_for(name)):
                    if step.to_native is None:
                        raise TypeError(f"this layout cannot be run backwards: {step.summary}")
                    part = step.to_native(part)
                native[native_name] = part
        return native

    def steps_for(self, name: str) -> list[Step]:
        """List the steps that apply to one of Hugging Face's names."""
        return [step for step in self.steps if re.search(step.pattern, name)]

    def fit(self, keys: Iterable[str]) -> Fit:
        """Find the prefix under which most keys are this layout's names."""
        matches: Counter[str] = Counter()
        landmarks: Counter[str] = Counter()
        for key in keys:
            for start in (0, *(found.end() for found in re.finditer(r"[./]", key))):
                if (is_landmark := self._probes.get(key[start:])) is not None:
                    matches[key[:start]] += 1
                    landmarks[key[:start]] += is_landmark
        prefix = max(matches, key=matches.__getitem__, default="")
        models = tuple(each for each, count in landmarks.items() if 2 * count > len(LANDMARKS))
        return Fit(self, prefix, matches[prefix], models)

    @cached_property
    def _probes(self) -> dict[str, bool]:
        names = [*Sizes(1, 1, 1, 1, 1).shapes(), *HEADS]
        return {self.native_names(name)[0]: name in LANDMARKS for name in names}


def best_fit(layouts: Sequence[Layout], keys: Iterable[str]) -> Fit:
    """Return the fit of the layout that explains the most keys, or the first of equals."""
    return max((layout.fit(keys) for layout in layouts), key=lambda fit: fit.matches)


def leading_axis(pattern: str, summary: str) -> Step:
    """Make the step that drops a first axis of length one."""

    def drop(tensor: LazyTensor) -> LazyTensor:
        return tensor.reshaped(*tensor.shape[1:])

    return Step(pattern, drop, lambda tensor: tensor.reshaped(1, *tensor.shape), summary)


def merge_heads(pattern: str, axis: int, summary: str) -> Step:
    """Make the step that merges the axis of the heads with the next, that of their channels."""

    def merge(tensor: LazyTensor) -> LazyTensor:
        before, (heads, size, *after) = tensor.shape[:axis], tensor.shape[axis:]
        return tensor.reshaped(*before, heads * size, *after)

    return Step(pattern, merge, None, summary)


# nn.Linear stores [out, in] and GPT-2's Conv1D [in, out]. attn.c_proj is square, so no shape
# error would show that it had been left out.
TRANSPOSE = Step(
    BLOCK_MATRICES,
    LazyTensor.transposed,
    LazyTensor.transposed,
    "transposed the four matrices of each block, the square attn.c_proj included",
)


# For a head that is stored as [width, vocabulary].
TRANSPOSE_HEAD = Step(
    r"^lm_head\.weight$", LazyTensor.transposed, LazyTensor.transposed, "transposed the head"
)
