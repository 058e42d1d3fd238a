"""A GPT-2 as people write it for themselves, under names that no format has."""

import math

import torch
from torch import Tensor, nn


class Layer(nn.Module):
    """Attention that is written by hand, and an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Add both branches to the stream."""
        normed, length = self.first(x), x.shape[1]
        q, k, v = (
            f(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        weights = (q @ k.mT / 8).masked_fill(future, -math.inf).softmax(-1)
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        return torch.add(x, self.down(nn.functional.gelu(self.up(self.second(x)))))


class OwnModel(nn.Module):
    """With GPT-2's vocabulary and context, and a tied head."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(50257, width))
        self.places = nn.Parameter(0.02 * torch.randn(1024, width))
        self.stack = nn.Sequential(*(Layer(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, ids: Tensor) -> Tensor:
        """Return the logits."""
        hidden: Tensor = self.stack(self.words[ids] + self.places[: ids.shape[1]])
        return hidden @ self.words.T
