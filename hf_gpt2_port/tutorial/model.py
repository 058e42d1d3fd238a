"""GPT-2 in plain PyTorch. Its state dict passes to and from the book's class of the same name."""

import math
from collections.abc import Mapping
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.options import AnySource, CastOptions
from hf_gpt2_port.plumbing.arguments import checked


class LayerNorm(nn.Module):
    """Layer normalisation, under the book's names for its parameters."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.eps = 1e-5
        self.scale = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        """Normalise each position, then scale and shift it."""
        return nn.functional.layer_norm(x, x.shape[-1:], self.scale, self.shift, self.eps)


class MultiHeadAttention(nn.Module):
    """Causal self-attention, with separate projections for query, key and value."""

    mask: Tensor

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        super().__init__()
        width, context = cfg["emb_dim"], cfg["context_length"]
        if width % cfg["n_heads"]:
            raise UsageError(f"n_heads, {cfg['n_heads']}, must divide emb_dim, {width}.")
        self.num_heads = cfg["n_heads"]
        self.W_query, self.W_key, self.W_value = (
            nn.Linear(width, width, bias=cfg["qkv_bias"]) for _ in range(3)
        )
        self.out_proj = nn.Linear(width, width)
        self.dropout = nn.Dropout(cfg["drop_rate"])
        self.register_buffer("mask", torch.ones(context, context).triu_(1))  # ones mark the future

    def forward(self, x: Tensor) -> Tensor:
        """Mix each position with those before it."""
        # Each becomes [batch, head, position, head size].
        query, key, value = (
            project(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for project in (self.W_query, self.W_key, self.W_value)
        )
        length = x.shape[1]
        scores = query @ key.mT / math.sqrt(key.shape[-1])
        attention = scores.masked_fill(self.mask[:length, :length].bool(), -math.inf).softmax(-1)
        mixed: Tensor = self.out_proj((self.dropout(attention) @ value).transpose(1, 2).flatten(2))
        return mixed


class FeedForward(nn.Module):
    """A block's MLP, four times as wide as the model."""

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        super().__init__()
        width = cfg["emb_dim"]
        self.layers = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(approximate="tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Transform each position by itself."""
        result: Tensor = self.layers(x)
        return result


class TransformerBlock(nn.Module):
    """Attention and an MLP, each after a norm and around a shortcut."""

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        super().__init__()
        self.att = MultiHeadAttention(cfg)
        self.ff = FeedForward(cfg)
        self.norm1, self.norm2 = LayerNorm(cfg["emb_dim"]), LayerNorm(cfg["emb_dim"])
        self.drop_shortcut = nn.Dropout(cfg["drop_rate"])

    def forward(self, x: Tensor) -> Tensor:
        """Add the attention's output to the input, then the MLP's."""
        x = x + self.drop_shortcut(self.att(self.norm1(x)))
        update: Tensor = self.drop_shortcut(self.ff(self.norm2(x)))
        return torch.add(x, update)


class GPTModel(nn.Module):
    """The book's GPT-2.

    `cfg` has vocab_size, context_length, emb_dim, n_heads, n_layers, drop_rate and qkv_bias.
    """

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        super().__init__()
        self.cfg = dict(cfg)
        self.tok_emb = nn.Embedding(cfg["vocab_size"], cfg["emb_dim"])
        self.pos_emb = nn.Embedding(cfg["context_length"], cfg["emb_dim"])
        self.drop_emb = nn.Dropout(cfg["drop_rate"])
        self.trf_blocks = nn.Sequential(*(TransformerBlock(cfg) for _ in range(cfg["n_layers"])))
        self.final_norm = LayerNorm(cfg["emb_dim"])
        self.out_head = nn.Linear(cfg["emb_dim"], cfg["vocab_size"], bias=False)

    def forward(self, in_idx: Tensor) -> Tensor:
        """Turn token ids [batch, position] into logits [batch, position, vocabulary]."""
        positions = torch.arange(in_idx.shape[1], device=in_idx.device)
        x = self.drop_emb(self.tok_emb(in_idx) + self.pos_emb(positions))
        logits: Tensor = self.out_head(self.final_norm(self.trf_blocks(x)))
        return logits

    @classmethod
    @checked
    def from_checkpoint(cls, source: AnySource, **options: Unpack[CastOptions]) -> Self:
        """Build the model, in evaluation mode, from any source that `convert` reads."""
        from hf_gpt2_port.tutorial.building import build_from_checkpoint

        return build_from_checkpoint(cls, source, options)
