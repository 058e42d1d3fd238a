"""SentencePiece's rules for characters and white space, as the stages of a tokenizer.json.

Words are marked after the text has been split, or a token added later would get a mark too.
"""

from dataclasses import dataclass

from hf_gpt2_port.containers.protobuf import Message
from hf_gpt2_port.model.vocabulary import any_of, replace_stage, split_stage
from hf_gpt2_port.tokenization.character_map import Stage, character_map

END_OF_TEXT, MARK = "<endoftext>", "\u2581"
UNIGRAM, WORD = 1, 3


@dataclass(frozen=True)
class Settings:
    """A model's settings. The numbers and defaults are those of sentencepiece_model.proto."""

    kind: int
    treat_whitespace_as_suffix: bool
    byte_fallback: bool
    character_map: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool
    escape_whitespaces: bool

    @staticmethod
    def of(model: Message) -> "Settings":
        """Read them from a model's trainer_spec and normalizer_spec."""
        if 2 not in model or 3 not in model:
            raise ValueError("its settings are missing")
        trainer, rules = model.message(2), model.message(3)
        return Settings(
            kind=trainer.integer(3, UNIGRAM),
            treat_whitespace_as_suffix=bool(trainer.integer(24)),
            byte_fallback=bool(trainer.integer(35)),
            character_map=rules.raw(2),
            add_dummy_prefix=bool(rules.integer(3, 1)),
            remove_extra_whitespaces=bool(rules.integer(4, 1)),
            escape_whitespaces=bool(rules.integer(5, 1)),
        )


def stages(model: Settings, symbols: list[str], *, by_line: bool) -> dict[str, Stage]:
    """Return the normaliser, the pre-tokenizer and the decoder for a model and its own symbols."""
    is_prefix = model.add_dummy_prefix and not model.treat_whitespace_as_suffix
    normalisers, splitters = _white_space(model, is_prefix=is_prefix)
    is_unigram = model.kind == UNIGRAM
    if symbols and not is_unigram:  # each part is then looked up whole
        splitters.append(split_stage(any_of(symbols), "Isolated"))
    if model.byte_fallback and (symbols or is_unigram):  # text must not become a byte's name
        splitters.append(split_stage(r"(?<=<0)x(?=\h\h>)", "MergedWithNext"))
    decoders = [
        replace_stage(MARK, " "),
        *[{"type": "ByteFallback"}] * model.byte_fallback,
        {"type": "Fuse"},
    ]
    if is_prefix:
        decoders.append(
            replace_stage(rf"(?<=\n|{END_OF_TEXT}) " if by_line else rf"(?<={END_OF_TEXT}) ", "")
        )
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    mapping = character_map(model.character_map, tuple(symbols))
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*mapping, *normalisers]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _white_space(rules: Settings, *, is_prefix: bool) -> tuple[list[Stage], list[Stage]]:
    """Return the normalisers and the pre-tokenizers that tidy spaces and turn them into marks."""
    normalisers, splitters = [replace_stage(" +", " ")] * rules.remove_extra_whitespaces, []
    if is_prefix and rules.remove_extra_whitespaces:
        splitters.append(split_stage(r"\A | \z", "Removed"))
    elif is_prefix:  # Metaspace adds no mark where there is one
        normalisers.append(replace_stage(rf"\A[ {MARK}]", "  "))
    elif rules.remove_extra_whitespaces:
        normalisers.append(replace_stage(r"\A | \z", ""))
    if rules.add_dummy_prefix and not is_prefix:
        normalisers.append(replace_stage(r"(?<=[\s\S])\z", " "))
    marks = {"replacement": MARK, "prepend_scheme": "always" if is_prefix else "never"}
    return normalisers, [*splitters, {"type": "Metaspace", **marks, "split": False}]
