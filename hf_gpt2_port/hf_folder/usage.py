"""The lines of Python that use a converted model, for the summary and the card."""

import json

from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.model.vocabulary import WORDS


def usage(checkpoint: Checkpoint, location: str) -> str:
    """Return an example of using the model. `location` is a Python expression for its folder."""
    write = _classifying if checkpoint.is_classifier else _generating
    return "\n".join(write(checkpoint, location))


def literal(text: object) -> str:
    """Spell a text as a Python string."""
    return json.dumps(str(text), ensure_ascii=False)


def _generating(checkpoint: Checkpoint, location: str) -> list[str]:
    vocabulary = checkpoint.vocabulary
    if vocabulary is None:
        return [
            "import torch",
            "from transformers import AutoModelForCausalLM",
            f"model = AutoModelForCausalLM.from_pretrained({location})",
            "logits = model(torch.tensor([[0]])).logits  # there is no tokenizer, so it takes ids",
        ]
    return [
        "from transformers import pipeline",
        f'generate = pipeline("text-generation", {location})',
        f'print(generate({literal(_prompt(checkpoint))})[0]["generated_text"])',
    ]


def _classifying(checkpoint: Checkpoint, location: str) -> list[str]:
    if checkpoint.vocabulary is None:
        how = "padded as in training" if checkpoint.reads_padding else "of one text"
        return [
            "import torch",
            "from transformers import AutoModelForSequenceClassification",
            f"model = AutoModelForSequenceClassification.from_pretrained({location})",
            f"ids = torch.tensor([[0]])  # the token ids {how}",
            "print(model.config.id2label[model(ids).logits.argmax().item()])",
        ]
    return [
        "from transformers import pipeline",
        f'classify = pipeline("text-classification", {location})',
        f"print(classify([{literal(_prompt(checkpoint))}], truncation=True))",
    ]


def _prompt(checkpoint: Checkpoint) -> str:
    """Choose a prompt that this tokenizer can encode, and that leaves room in this context."""
    vocabulary = checkpoint.vocabulary
    known = vocabulary.ids if vocabulary else {}
    can_spell = vocabulary and vocabulary.kind != WORDS and set("Hello") <= known.keys()
    if checkpoint.sizes.n_positions >= 16 and can_spell:
        return "Hello"
    word = next((token for token in known if token.isalnum()), next(iter(known)))
    # The pipeline puts no space between a prompt and the first new word.
    if vocabulary and vocabulary.kind == WORDS:
        return min(f"{word} ", word, key=lambda text: len(vocabulary.try_encoding(text) or text))
    return word
