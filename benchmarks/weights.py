"""Generated GPT-2 weights, of any of the benchmark's sizes."""

import torch

from hf_gpt2_port.model.checkpoint import EMBEDDING, Checkpoint, Sizes
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE

# Width and layers. 142M is none of GPT-2's sizes, so that nothing has been tuned on it.
SIZES = {
    "tiny": (192, 2),
    "124M": (768, 12),
    "142M": (896, 10),
    "355M": (1024, 24),
    "774M": (1280, 36),
    "1558M": (1600, 48),
}
HEAD_SIZE, CONTEXT = 64, 1024
CODE = HEAD_SIZE // 2


def generated(size: str) -> Checkpoint:
    """Return a GPT-2 of this size, with random weights."""

    def tensor(seed: int, name: str, shape: tuple[int, ...]) -> LazyTensor:
        def load() -> torch.Tensor:
            noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
            return noise.sub_(0.5).mul_(0.07).add_("ln_" in name and "weight" in name)

        return LazyTensor(shape, torch.float32, load)

    width, layers = SIZES[size]
    shapes = Sizes(GPT2_VOCAB_SIZE, CONTEXT, width, layers, 4 * width).shapes()
    tensors = {name: tensor(n, name, shape) for n, (name, shape) in enumerate(shapes.items())}
    heads = width // HEAD_SIZE
    return Checkpoint(origin=size, tensors=tensors, n_head=heads, implies_gpt2_tokenizer=True)


def able_to_copy(checkpoint: Checkpoint) -> Checkpoint:
    """Wire the first two blocks to predict repeated tokens, so that the head count can be measured.

    The first notes each token's predecessor. The second looks for the token among those notes.
    """
    width, eye = checkpoint.sizes.n_embd, torch.eye(CODE)
    token, position, previous, note, answer = (slice(n * CODE, (n + 1) * CODE) for n in range(5))
    codes = torch.randn(GPT2_VOCAB_SIZE, CODE, generator=torch.Generator().manual_seed(0)).sign()
    tokens, positions = torch.zeros(GPT2_VOCAB_SIZE, width), torch.zeros(CONTEXT, width)
    tokens[:, token] = 10 * codes
    positions[:, position], positions[:, previous] = (
        10 * codes[1 : CONTEXT + 1],
        10 * codes[:CONTEXT],
    )
    head = torch.zeros_like(tokens)
    head[:, answer] = codes
    wired = {EMBEDDING: tokens, "wpe.weight": positions, "lm_head.weight": head}
    for block, (query, key, result) in enumerate(
        [(previous, position, note), (token, note, answer)]
    ):
        # By halves of a head. The second head matches in one half and carries in the other, so it
        # cannot be split. Its neighbours do the opposite, so it cannot be merged with them.
        into, out = torch.zeros(width, 3, width // CODE, CODE), torch.zeros(width, width)
        for half, gain in enumerate([-32, -32, 4, 0, -32, -32]):
            into[query, 0, half], into[key, 1, half] = gain * eye, eye
        into[token, 2, 3], out[3 * CODE : 4 * CODE, result] = eye, 5 * eye
        wired[f"h.{block}.attn.c_attn.weight"] = into.flatten(1)
        wired[f"h.{block}.attn.c_proj.weight"] = out
    return checkpoint.with_tensors({name: LazyTensor.of(t) for name, t in wired.items()})
