"""The converted model's answer to --prompt."""

from typing import Any

import torch

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.tokenization.vocabulary import CHARACTERS

NEW_TOKENS = 40


def sample(checkpoint: Checkpoint, model: Any, tokenizer: Any | None, prompt: str) -> str:
    """A prompt that cannot be used says why, since it is no reason to lose the conversion."""
    vocabulary, context = checkpoint.vocabulary, checkpoint.sizes.n_positions
    if tokenizer is None or vocabulary is None:
        return "(none, since there is no tokenizer)"
    prompt = prompt.encode(errors="replace").decode()
    if vocabulary.kind == CHARACTERS and (foreign := set(prompt) - vocabulary.ids.keys()):
        return f"(none, since the model has no character {min(foreign)!r})"
    ids = tokenizer(prompt, verbose=False)["input_ids"]
    if not ids and tokenizer.bos_token_id is None:
        return "(none, since the prompt is empty)"
    ids = ids or [tokenizer.bos_token_id]
    if checkpoint.is_classifier:
        length = checkpoint.padded_length
        if checkpoint.reads_padding and not (length and tokenizer.pad_token):
            return "(none, since it is not known how texts were padded in training)"
        ids = (ids + [tokenizer.pad_token_id] * length)[:length] if length else ids[:context]
        label = model(torch.tensor([ids])).logits.argmax().item()
        return f"{prompt} -> {checkpoint.config['id2label'][label]}"
    if len(ids) >= context:
        return f"(none, since the prompt fills the context of {context} tokens)"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        generated = model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            max_new_tokens=min(NEW_TOKENS, context - len(ids)),
            do_sample=True,
            temperature=0.7,
        )
    return str(tokenizer.decode(generated[0], skip_special_tokens=True))
