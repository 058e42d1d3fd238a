"""Measure a module's matrices, and fit them into stock GPT-2 with the same logits."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from hf_gpt2_port.errors import grouped
from hf_gpt2_port.live.precision import widened
from hf_gpt2_port.live.state import MODULE
from hf_gpt2_port.live.tracing.affine import Affine, read_affine, scaled
from hf_gpt2_port.live.tracing.anatomy import Anatomy, Branch
from hf_gpt2_port.live.tracing.graph import ROUNDING, Stretch
from hf_gpt2_port.live.tracing.norms import Norm
from hf_gpt2_port.live.tracing.positions import embedding_stretch, position_table
from hf_gpt2_port.model.checkpoint import EMBEDDING, HEAD_BIAS, Draft, Notes, Sizes
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing import progress
from hf_gpt2_port.report import TRACED

STEPS = {
    "traced": "read the weights off the operations of a forward pass, with no use of names",
    "heads": "stacked the heads, which are computed one by one",
    "attention scale": "folded an attention scale of {:.6g} into the queries",
    "grouped": "repeated the keys and values that several heads share",
    "narrow": "filled the attention with zeros, to {} heads of {} channels",
    "no projection": "used the identity where attention has no output projection",
    "no branch": "added empty layers where a block has no attention or no MLP",
    "product": "multiplied out matrices that are made of several, as with LoRA",
    "factor": "folded a factor of {:.6g} on {} into the weights",
    "unbiased": "rescaled the norms' gains and epsilon, since their variance is the unbiased one",
    "positions": "wrote the positions that the module computes, such as sinusoids, as a table",
    "no positions": "filled the position table with zeros, since the module adds no positions",
}


def traced_draft(anatomy: Anatomy, context: int, head_name: str) -> Draft:
    """Return GPT-2's tensors. Those that are not plain copies are still in float64."""
    fitting = _Fitting(anatomy, context)
    fitting.add_embeddings()
    for number, (attention, mlp) in enumerate(progress.track(anatomy.blocks, "Tracing", "block")):
        if attention:
            fitting.add_attention(f"h.{number}", attention)
        if mlp:
            fitting.add_mlp(f"h.{number}", mlp)
    fitting.add_head(head_name)
    tensors = fitting.completed()
    unfolded = {name: tensors.pop(name) for name in [HEAD_BIAS] if name in tensors}
    notes = Notes(steps=tuple(fitting.steps.values()), dropped=_unused(anatomy))
    return Draft(origin=MODULE, format=TRACED, tensors=tensors, unfolded=unfolded, notes=notes)


class _Fitting:
    """Collects GPT-2's tensors, and a sentence for each kind of fold."""

    def __init__(self, anatomy: Anatomy, context: int) -> None:
        self.anatomy, self.steps = anatomy, {"traced": STEPS["traced"]}
        inner = max((b.mlp.input.width for b in anatomy.branches if b.mlp), default=anatomy.width)
        rows, blocks = anatomy.trace.vocab_size, len(anatomy.blocks)
        self.sizes = Sizes(rows, context, anatomy.width, blocks, inner)
        self._parameters = list(anatomy.trace.runner.module.parameters())
        dtypes = {tensor.dtype for tensor in self._parameters if tensor.is_floating_point()}
        self._dtypes = sorted(dtypes, key=lambda dtype: (dtype.itemsize, str(dtype)))
        self._tensors: dict[str, Tensor] = {}

    def add_embeddings(self) -> None:
        """Add the token and position tables."""
        found = read_affine(embedding_stretch(self.anatomy), has_positions=True)
        tables = [lookup.table for lookup in self.anatomy.trace.lookups]
        if tables[0] is None:  # one-hot vectors
            tokens = found.weight
        elif found.is_identity:
            tokens = scaled(tables[0], found.factor)
        else:
            rows = torch.cat([widened(table)[: self.sizes.vocab_size] for table in tables], 1)
            tokens = self._as_product(rows @ widened(found.weight))
        self._note_factor(found.factor, "the embeddings")
        positions = position_table(self.anatomy, self.sizes.n_positions)
        if not positions.any():
            self._note("no positions")
        elif not any(map(self._is_parameter, (positions, positions / found.factor))):
            self._note("positions")
        self._add({EMBEDDING: tokens, "wpe.weight": positions})

    def add_attention(self, block: str, branch: Branch) -> None:
        """Add a block's first norm and its attention, with each head in a slot of GPT-2's size."""
        into, out = self._maps(branch, "attention's output")
        n_head, size = self.anatomy.n_head, self.anatomy.width // self.anatomy.n_head
        queries, keys, values = _by_head(branch, into)
        self._as_product(torch.cat([*queries, *keys, *values], 1)[:-1])
        if not self.anatomy.scale_settings:
            scales = torch.cat([heads.scales for heads in branch.heads]).tolist()
            queries = [q * s * math.sqrt(size) for q, s in zip(queries, scales, strict=True)]
            if not math.isclose(scales[0], branch.heads[0].size ** -0.5):
                self._note("attention scale", scales[0])
        if len(branch.heads) > 1:
            self._note("heads")
        if any(key.any() and torch.equal(key, other) for key in keys[:1] for other in keys[1:]):
            self._note("grouped")
        if out.is_identity:
            self._note("no projection")
        if len(keys) < n_head or any(head.shape[1] < size for head in (*keys, *values)):
            self._note("narrow", n_head, size)

        def in_slots(heads: Iterable[Tensor]) -> Tensor:
            return _padded(torch.cat([_padded(head, size) for head in heads], 1), n_head * size)

        qkv = torch.cat([in_slots(heads) for heads in (queries, keys, values)], 1)
        back = in_slots(out.weight.T.split([value.shape[1] for value in values], 1)).T
        self._add_norm(f"{block}.ln_1", branch.norm)
        self._add_layer(f"{block}.attn.c_attn", qkv[:-1], qkv[-1])
        self._add_layer(f"{block}.attn.c_proj", back, out.bias)

    def add_mlp(self, block: str, branch: Branch) -> None:
        """Add a block's second norm and its MLP."""
        into, out = self._maps(branch, "the MLP's output")
        self._as_product(into.matrix)
        self._note_factor(into.factor, "the MLP's input")
        inner = self.sizes.n_inner
        self._add_norm(f"{block}.ln_2", branch.norm)
        self._add_layer(f"{block}.mlp.c_fc", _padded(into.weight, inner), _padded(into.bias, inner))
        self._add_layer(f"{block}.mlp.c_proj", _padded(out.weight.T, inner).T, out.bias)

    def add_head(self, name: str) -> None:
        """Add the final norm and the head. The norm takes a factor, so a tied head stays tied."""
        head = read_affine(self.anatomy.head)
        self._note_factor(head.factor, "the logits")
        self._add_norm("ln_f", self.anatomy.final_norm, head.factor)
        self._add({name: self._as_product(head.matrix).T})
        self._add({HEAD_BIAS: head.bias} if head.bias.any() else {})

    def completed(self) -> dict[str, LazyTensor]:
        """Return the tensors in GPT-2's order, with empty layers where the module has none."""
        tensors = {}
        for name, shape in self.sizes.shapes().items():
            if name not in self._tensors:
                self._note("no branch")
            tensors[name] = LazyTensor.zeros(shape, self._dtypes[0])
        return tensors | {name: LazyTensor.of(tensor) for name, tensor in self._tensors.items()}

    def _maps(self, branch: Branch, output: str) -> tuple[Affine, Affine]:
        """Measure the maps into a branch's non-linear part, and out of it to the stream."""
        into = read_affine(Stretch([branch.norm.output], branch.inputs))
        out = read_affine(Stretch(branch.outputs, [branch.step.end], [branch.step.start]))
        factor = out.factor * (branch.mlp.factor if branch.mlp else 1)
        self._note_factor(factor, output)
        return into, Affine(self._as_product(out.matrix), factor, out.offsets)

    def _add_norm(self, name: str, norm: Norm, factor: float = 1.0) -> None:
        if norm.is_unbiased:
            self._note("unbiased")
        self._note_factor(norm.factor, "a norm's output")
        self._add_layer(name, norm.gain * factor, norm.bias * factor)

    def _add_layer(self, name: str, weight: Tensor, bias: Tensor) -> None:
        self._add({f"{name}.weight": weight, f"{name}.bias": bias})

    def _add(self, tensors: dict[str, Tensor]) -> None:
        self._tensors |= {name: self._as_stored(tensor) for name, tensor in tensors.items()}

    def _as_stored(self, tensor: Tensor) -> Tensor:
        """Return a measured tensor in the module's dtype, if only rounding sets it apart."""
        if tensor.dtype in self._dtypes:
            return tensor
        narrowed = (tensor.to(dtype) for dtype in self._dtypes)
        exact = (t for t in narrowed if torch.allclose(t.to(tensor), tensor, ROUNDING, 1e-15))
        return next(exact, tensor)

    def _as_product(self, matrix: Tensor) -> Tensor:
        """Note a matrix that is no copy of stored values, and return it."""
        stored = self._as_stored(matrix)
        if stored.dtype not in self._dtypes:
            self._note("product")
        return stored

    def _is_parameter(self, table: Tensor) -> bool:
        """Tell whether a table is some rows of a parameter."""
        for each in self._parameters:
            if each.shape[-1:] == table.shape[-1:] and len(table) <= each.shape[:-1].numel():
                rows, last = each.reshape(-1, table.shape[1]).cpu(), table[-1]
                likely = rows[torch.isclose(widened(rows[:, 0]), last[0])]  # or it takes gigabytes
                if torch.isclose(widened(likely), last).all(1).any():
                    return True
        return False

    def _note(self, kind: str, *values: object) -> None:
        self.steps.setdefault(kind, STEPS[kind].format(*values))

    def _note_factor(self, factor: float, on: str) -> None:
        if factor != 1:
            self.steps.setdefault(on, STEPS["factor"].format(factor, on))


def _by_head(branch: Branch, into: Affine) -> list[list[Tensor]]:
    """Split a map into each head's queries, keys and values, with the bias as the last row."""
    whole = torch.cat([widened(into.weight), into.bias[None]])
    parts = iter(whole.split([port.width for port in branch.inputs], 1))
    return [[m for heads in branch.heads for m in next(parts).chunk(heads.count, 1)] for _ in "qkv"]


def _padded(tensor: Tensor, width: int) -> Tensor:
    """Lengthen the last axis with zeros."""
    missing = width - tensor.shape[-1]
    return functional.pad(tensor, (0, missing)) if missing else tensor


def _unused(anatomy: Anatomy) -> tuple[str, ...]:
    trace = anatomy.trace
    read = trace.recorder.read | {t.untyped_storage() for n in trace.nodes for t in n.constants}
    parameters = trace.runner.module.named_parameters()
    names = [name for name, tensor in parameters if tensor.untyped_storage() not in read]
    return (f"weights that the logits do not depend on: {grouped(names)}",) if names else ()
