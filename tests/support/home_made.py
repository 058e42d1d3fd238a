"""GPTs in the many ways that people write them, with at most one feature that GPT-2 lacks."""

import math
import random
from dataclasses import dataclass, fields

import torch
from torch import nn
from torch.nn import functional

from hf_gpt2_port.model.activations import ACTIVATIONS

WAYS = {
    "sizes": [(50, 16, 24, 4), (24, 12, 24, 2), (63, 8, 16, 1), (11, 32, 32, 4), (35, 8, 20, 2)],
    "layers": [1, 2, 3],
    "lookup": ["embedding", "index", "one-hot", "factored", "adapted"],
    "positions": ["learned", "parameter", "sinusoids", "none"],
    "embedding_scale": [1, 1, 4.5],
    "norm": ["torch", "by hand", "gain first", "unbiased", "no affine"],
    "epsilon": [1e-5, 1e-6, 1e-12],
    "linear": ["torch", "conv1d", "einsum", "convolution", "lora", "no bias"],
    "attention": [
        *("fused", "vkq", "interleaved", "per head", "buffer", "einsum", "transposed", "sdpa"),
        *("multihead", "grouped", "narrow", "baddbmm"),
    ],
    "mask": ["fill", "add", "where", "multiply", "in place"],
    "scale": ["usual", "usual", "width", "none", "by layer", "on keys"],
    "projection": ["one", "one", "none", "two"],
    "activation": [*ACTIVATIONS, "erf by hand", "tanh by hand", "half last"],
    "block": ["whole", "whole", "whole", "no mlp", "two mlps", "in place", "halved"],
    "head": ["tied", "untied", "biased", "scaled"],
    "output": [
        *("logits", "tuple", "dict", "flat", "last", "last early", "channels first"),
        *("log-softmax", "logsumexp", "probabilities"),
    ],
    "is_sequence_first": [False, False, True],
}
# Each feature, with the words that its refusal must have.
FEATURES = {
    "post-norm": "post-norm",
    "residual after norm": "post-norm",
    "no mask": "not causal",
    "late mask": "not causal",
    "window": "sliding window",
    "rotary": "rotary",
    "alibi": "ALiBi",
    "rms": "RMSNorm",
    "eps outside": "epsilon is outside",
    "two epsilons": "different epsilons",
    "gate": "gated MLP",
    "deep mlp": "more than one activation",
    "experts": "mixture of experts",
    "clipped": "clipped",
    "elu": "an activation that is none of",
    "qk norm": "QK-norm",
    "score cap": "scores that are capped",
    "logit cap": "soft cap",
    "no final norm": "no final norm",
    "no norm": "does not start with a LayerNorm",
    "embedding norm": "norm on the embeddings",
    "parallel": "parallel attention and MLP",
    "scaled residual": "residual that is scaled",
    "no residual": "no residual connection",
    "sandwich": "after attention",
    "skip": "extra residual paths",
    "wide heads": "do not fit",
    "dropout": "random results",
}


@dataclass(frozen=True)
class Choices:
    sizes: tuple = (50, 16, 24, 4)  # vocabulary, context, width and heads
    layers: int = 2
    lookup: str = "embedding"
    positions: str = "learned"
    embedding_scale: float = 1
    norm: str = "torch"
    epsilon: float = 1e-5
    linear: str = "torch"
    attention: str = "fused"
    mask: str = "fill"
    scale: str = "usual"
    projection: str = "one"
    activation: str = "gelu"
    block: str = "whole"
    head: str = "untied"
    output: str = "logits"
    is_sequence_first: bool = False
    feature: str | None = None
    seed: int = 0

    @staticmethod
    def drawn(seed):
        draw = random.Random(seed)
        ways = {each.name: draw.choice(WAYS[each.name]) for each in fields(Choices)[:-2]}
        feature = draw.choice([None] * 2 * len(FEATURES) + list(FEATURES))
        if feature:  # the features are written into these
            ways |= {"block": "whole", "layers": max(2, ways["layers"])}
            if ways["attention"] in ("sdpa", "multihead", "narrow"):
                ways["attention"] = "fused"
        return Choices(**ways, feature=feature, seed=seed)


class Part(nn.Module):
    """Registers its submodules under meaningless names, in any order."""

    def __init__(self, c, **parts):
        super().__init__()
        self.c, draw = c, random.Random(c.seed)
        self.names = {role: f"p{draw.randrange(10**6)}" for role in parts}
        for role in sorted(parts, key=self.names.get):
            setattr(self, self.names[role], parts[role])

    def __getitem__(self, role):
        return getattr(self, self.names[role])


def weights(*shape, around=0.0):
    return nn.Parameter(0.25 * torch.randn(shape) + around)


class Linear(Part):
    def __init__(self, c, rows, columns):
        shape = (rows, columns) if c.linear in ("conv1d", "einsum") else (columns, rows)
        lora = {"a": weights(rows, 2), "b": weights(2, columns)} if c.linear == "lora" else {}
        bias = None if c.linear == "no bias" else weights(columns)
        super().__init__(c, weight=weights(*shape), bias=bias, **lora)

    def forward(self, x):
        weight, bias = self["weight"], self["bias"]
        match self.c.linear:
            case "conv1d":
                return torch.addmm(bias, x.flatten(0, 1), weight).view(*x.shape[:2], -1)
            case "einsum":
                return torch.einsum("bti,io->bto", x, weight) + bias
            case "convolution":
                return functional.conv1d(x.mT, weight[..., None], bias).mT
            case "lora":
                return functional.linear(x, weight, bias) + 1.5 * (x @ self["a"] @ self["b"])
        return functional.linear(x, weight, bias)


class Norm(Part):
    def __init__(self, c, epsilon=None):
        super().__init__(c, gain=weights(c.sizes[2], around=1), bias=weights(c.sizes[2]))
        self.epsilon = epsilon or c.epsilon

    def forward(self, x):
        gain, bias, epsilon, mean = self["gain"], self["bias"], self.epsilon, x.mean(-1, True)
        match self.c.feature if self.c.feature in ("rms", "eps outside") else self.c.norm:
            case "rms":
                return x * torch.rsqrt(x.square().mean(-1, True) + epsilon) * gain
            case "eps outside":
                return gain * (x - mean) / (x.std(-1, keepdim=True) + 1e-5) + bias
            case "by hand":
                x = x.float() - mean
                return x * torch.rsqrt(x.pow(2).mean(-1, True) + epsilon) * gain + bias
            case "gain first":
                return gain * (x - mean) / (x.var(-1, False, True) + epsilon).sqrt() + bias
            case "unbiased":
                return (x - mean) / (x.var(-1, keepdim=True) + epsilon).sqrt() * gain + bias
            case "no affine":
                return functional.layer_norm(x, x.shape[-1:], eps=epsilon)
        return functional.layer_norm(x, x.shape[-1:], gain, bias, epsilon)


class Attention(Part):
    def __init__(self, c, layer):
        _, context, width, count = c.sizes
        size = width // count - (c.attention == "narrow") + (c.feature == "wide heads")
        shared = 1 if c.attention == "grouped" else count
        self.count, self.size, self.shared, self.layer = count, size, shared, layer
        if c.attention == "multihead":
            inputs = nn.MultiheadAttention(width, count, batch_first=True)
        elif c.attention in ("per head", "buffer"):
            inputs = nn.ModuleList(Linear(c, width, size) for _ in range(3 * count))
        else:
            inputs = Linear(c, width, (count + 2 * shared) * size)
        outputs = {"none": 0, "one": 1, "two": 2}[c.projection] or int(count * size != width)
        back = (Linear(c, width if n else count * size, width) for n in range(outputs))
        super().__init__(c, inputs=inputs, back=nn.Sequential(*back))
        past = torch.ones(context, context).tril()
        past = past.triu(3 - context) if c.feature == "window" else past
        self.register_buffer("past", past.fill_(1) if c.feature == "no mask" else past)

    def forward(self, x):
        length, kind, inputs = x.shape[1], self.c.attention, self["inputs"]
        if kind == "multihead":
            return self["back"](inputs(x, x, x, attn_mask=self.past[:length, :length] == 0)[0])
        if kind in ("per head", "buffer"):
            parts = [layer(x)[:, None] for layer in inputs]
            heads = [self.attend(*parts[n : n + 3])[:, 0] for n in range(0, len(parts), 3)]
            if kind == "per head":
                return self["back"](torch.cat(heads, -1))
            whole = torch.empty(len(x), length, self.count * self.size, device=x.device)
            for place, head in zip(whole.split(self.size, -1), heads, strict=True):
                place[:] = head
            return self["back"](whole.to(x.dtype))
        heads = inputs(x).unflatten(-1, (-1, self.size)).transpose(1, 2)
        query, key, value = heads.split([self.count, self.shared, self.shared], 1)
        if kind == "interleaved":
            query, key, value = (heads[:, n::3] for n in range(3))
        if kind == "vkq":
            query, value = value, query
        return self["back"](self.attend(query, key, value).transpose(1, 2).flatten(2))

    def attend(self, query, key, value):
        c, length = self.c, query.shape[2]
        scales = {"width": c.sizes[2] ** -0.5 / 2, "none": 1, "on keys": 1}
        scale = scales.get(c.scale, self.size**-0.5) / (self.layer + 1) ** (c.scale == "by layer")
        key = key / math.sqrt(self.size) if c.scale == "on keys" else key
        if c.feature == "rotary":
            angle = torch.arange(length)[:, None] * 0.3
            query, key = (x * angle.cos() + x.flip(-1) * angle.sin() for x in (query, key))
        if c.feature == "qk norm":
            query, key = (functional.normalize(x, dim=-1) for x in (query, key))
        if c.attention == "sdpa":
            attend = functional.scaled_dot_product_attention
            return attend(query, key, value, is_causal=True, scale=scale)
        if c.attention == "einsum":
            scores = torch.einsum("bhqc,bhkc->bhqk", query, key) * scale
            return torch.einsum("bhqk,bhkc->bhqc", self.softmax(scores), value)
        if c.attention == "transposed":
            return (value.mT @ self.softmax((key @ query.mT).mT * scale).mT).mT
        if c.attention == "baddbmm":
            operands = query.flatten(0, 1), key.flatten(0, 1).mT
            scores = torch.baddbmm(query.new_empty(1), *operands, beta=0, alpha=scale)
            return self.softmax(scores.unflatten(0, query.shape[:2])) @ value
        return self.softmax(query @ key.mT * scale) @ value

    def softmax(self, scores):
        c, length = self.c, scores.shape[-1]
        past = self.past[:length, :length]
        if c.feature == "late mask":
            return scores.softmax(-1) * past
        if c.feature == "alibi":
            scores = scores + 0.1 * torch.arange(length)
        if c.feature == "score cap":
            scores = scores.clamp(max=50)
        match c.mask:
            case "add":
                scores = scores + (1 - past) * -1e9
            case "where":
                scores = torch.where(past.bool(), scores, torch.finfo(scores.dtype).min)
            case "multiply":
                scores = scores * past - 1e4 * (1 - past)
            case "in place":
                scores[..., :].masked_fill_(past == 0, -math.inf)
            case _:
                scores = scores.masked_fill(past == 0, -math.inf)
        return functional.dropout(scores.softmax(-1), 0.2, self.training or c.feature == "dropout")


BY_HAND = {
    "erf by hand": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "tanh by hand": lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    "half last": lambda x: x * (1 + torch.erf(x * 0.5**0.5)) * 0.5,
    "clipped": lambda x: x.relu().clamp(max=5000),
    "elu": functional.elu,
}


class Mlp(Part):
    def __init__(self, c, layer):
        width = c.sizes[2]
        inner = 2 * width + 2 * layer * (c.block == "two mlps")
        parts = {"up": Linear(c, width, inner), "down": Linear(c, inner, width)}
        extra = {"gate": width, "deep mlp": inner, "experts": width}.get(c.feature)
        super().__init__(c, **parts, **{"extra": Linear(c, extra, inner)} if extra else {})

    def forward(self, x):
        feature, functions = self.c.feature, ACTIVATIONS | BY_HAND
        activation = functions.get(feature) or functions[self.c.activation]
        hidden = activation(self["up"](x))
        if feature == "gate":
            hidden = hidden * self["extra"](x)
        if feature == "deep mlp":
            hidden = activation(self["extra"](hidden))
        if feature == "experts":
            hidden = hidden * self["extra"](x).topk(1).values
        return self["down"](hidden)


class Block(Part):
    def __init__(self, c, layer):
        norms = {f"norm{n}": Norm(c, 0.01 * (c.feature == "two epsilons")) for n in (1, 2, 3)}
        super().__init__(c, attend=Attention(c, layer), mlp=Mlp(c, layer), **norms)

    def forward(self, x):
        attend, mlp, norm1, norm2 = (self[role] for role in ("attend", "mlp", "norm1", "norm2"))
        match self.c.feature or self.c.block:
            case "post-norm":
                x = norm1(x + attend(x))
                return norm2(x + mlp(x))
            case "residual after norm":
                x = norm1(x)
                x = norm2(x + attend(x))
                return x + mlp(x)
            case "parallel":
                return x + attend(norm1(x)) + mlp(norm2(x))
            case "no norm":
                x = x + attend(x)
            case "no residual":
                x = attend(norm1(x))
            case "sandwich":
                x = x + self["norm3"](attend(norm1(x)))
            case "scaled residual":
                x = 2 * x + attend(norm1(x))
            case "no mlp":
                return x + attend(norm1(x))
            case "two mlps":
                x = x + mlp(self["norm3"](x))
                x = x + attend(norm1(x))
            case "in place":
                x = x.clone()
                x += attend(norm1(x))
            case "halved":
                x = attend(norm1(x)) / 2 + x
            case _:
                x = x + attend(norm1(x))
        return x + mlp(norm2(x))


class HomeMade(Part):
    def __init__(self, c=None, **choices):
        c = c or Choices(**choices)
        rows, context, width, _ = c.sizes
        with torch.random.fork_rng():
            torch.manual_seed(c.seed)
            super().__init__(
                c,
                tokens=weights(rows, width),
                narrow=weights(rows, 2),
                widen=weights(2, width),
                positions=weights(context, width),
                blocks=nn.ModuleList(Block(c, layer) for layer in range(c.layers)),
                norm=Norm(c),
                head=weights(rows, width),
                bias=weights(rows),
            )
        angles = torch.arange(context)[:, None] / 100 ** torch.linspace(0, 1, width)
        self.register_buffer("sinusoids", angles.sin(), persistent=False)

    def forward(self, ids):
        c = self.c
        x = start = self.embed(ids.T if c.is_sequence_first else ids)
        x = self["norm"](x) if c.feature == "embedding norm" else x
        for block in self["blocks"]:
            x = block(x) + start if c.feature == "skip" else block(x)
        x = x[:, -1:] if c.output == "last early" else x
        x = x if c.feature == "no final norm" else self["norm"](x)
        x = x[:, [-1]] if c.output == "last" else x
        head = self["tokens" if c.head in ("tied", "scaled") else "head"]
        logits = functional.linear(x, head, self["bias"] if c.head == "biased" else None)
        logits = logits / 3 if c.head == "scaled" else logits
        return self.pack(30 * torch.tanh(logits / 30) if c.feature == "logit cap" else logits)

    def embed(self, ids):
        c, tokens, length = self.c, self["tokens"], ids.shape[1]
        x = tokens[ids] if c.lookup == "index" else functional.embedding(ids, tokens)
        if c.lookup == "one-hot":
            x = functional.one_hot(ids, len(tokens)).to(tokens.dtype) @ tokens
        if c.lookup in ("factored", "adapted"):
            x = self["narrow"][ids] @ self["widen"] + (x if c.lookup == "adapted" else 0)
        x = x * c.embedding_scale
        if c.positions == "learned":
            return x + functional.embedding(
                torch.arange(length, device=ids.device), self["positions"]
            )
        if c.positions == "none":
            assert length <= c.sizes[1]
            return x
        return x + (self["positions"] if c.positions == "parameter" else self.sinusoids)[:length]

    def pack(self, logits):
        return {
            "tuple": (logits, None),
            "dict": {"loss": logits.mean(), "scores": logits},
            "flat": logits.flatten(0, 1),
            "channels first": logits.mT,
            "log-softmax": logits.log_softmax(-1),
            "logsumexp": logits - logits.logsumexp(-1, True),
            "probabilities": logits.softmax(-1),
        }.get(self.c.output, logits)

    def log_probabilities(self, ids):
        """For one sequence, at the positions that the module returns."""
        with torch.no_grad():
            result = self.eval()(ids[:, None] if self.c.is_sequence_first else ids[None])
        match self.c.output:
            case "tuple" | "dict":
                result = result["scores" if self.c.output == "dict" else 0]
            case "channels first":
                result = result.mT
            case "probabilities":
                result = result.log()
        return result.reshape(-1, self.c.sizes[0]).log_softmax(-1)
