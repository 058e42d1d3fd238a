"""The converted model's answer to --prompt."""

from typing import Any

import torch
from torch import Tensor

from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.model.vocabulary import WORDS

NEW_TOKENS = 40
TOP_K = 50
TEMPERATURE = 0.7
KEPT_SETTINGS = ("eos_token_id", "pad_token_id", "suppress_tokens")


def sample(checkpoint: Checkpoint, model: Any, tokenizer: Any | None, prompt: str) -> str:
    """Continue or classify a prompt. An unusable one gives the reason, and does not raise."""
    vocabulary, context = checkpoint.vocabulary, checkpoint.sizes.n_positions
    if tokenizer is None or vocabulary is None:
        return "(none, since there is no tokenizer)"
    prompt = prompt.encode(errors="replace").decode()
    if vocabulary.try_encoding(prompt) is None:
        what, parts = (
            ("word", prompt.split()) if vocabulary.kind == WORDS else ("character", prompt)
        )
        foreign = min((p for p in parts if vocabulary.try_encoding(p) is None), default=prompt)
        return f"(none, since the model has no {what} {foreign!r})"
    ids = tokenizer(prompt, truncation=checkpoint.is_classifier, verbose=False)["input_ids"]
    if not ids and (tokenizer.bos_token_id is None or checkpoint.is_classifier):
        return "(none, since the prompt is empty)"
    ids = ids or [tokenizer.bos_token_id]
    if checkpoint.is_classifier:
        label = model(torch.tensor([ids])).logits.argmax().item()
        return f"{prompt} -> {checkpoint.config['id2label'][label]}"
    if len(ids) >= context:
        return f"(none, since the prompt fills the context of {context} tokens)"
    continued = _continued(model, ids, min(len(ids) + NEW_TOKENS, context))
    return str(tokenizer.decode(continued, skip_special_tokens=True))


def _continued(model: Any, ids: list[int], length: int) -> list[int]:
    """Sample up to `length` ids, without drawing from the caller's random numbers."""
    generator, own = torch.Generator().manual_seed(0), model.generation_config

    def with_noise(_: Tensor, logits: Tensor) -> Tensor:
        # Taking the best after Gumbel noise is sampling.
        noise = torch.empty_like(logits).exponential_(generator=generator).log()
        worst = logits.topk(min(TOP_K, logits.shape[-1])).values[:, -1:]
        return (logits / TEMPERATURE - noise).masked_fill(logits < worst, -torch.inf)

    # The source's own settings could ask for beams, or for code from the Hub.
    model.generation_config = type(own)(**{key: getattr(own, key) for key in KEPT_SETTINGS})
    generated: Tensor = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        max_new_tokens=length - len(ids),
        logits_processor=[with_noise],
    )
    return generated[0].tolist()
