"""The tokens that transformers' settings add to a vocabulary, and put around a text."""

import re
from dataclasses import replace
from typing import Any

from hf_gpt2_port.containers.contents import expect
from hf_gpt2_port.errors import damaged
from hf_gpt2_port.model.vocabulary import BYTE_LEVEL, Vocabulary, added_token

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# The entries of tokenizer_config.json that transformers acts on. Others may hold paths or secrets.
CARRIED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("add_prefix_space", "split_special_tokens"), (bool,)),
    **dict.fromkeys(("clean_up_tokenization_spaces", "sanitize_control_tokens"), (bool,)),
    **dict.fromkeys(("padding_side", "truncation_side"), (str,)),
    **dict.fromkeys(("model_input_names", "chat_control_tokens"), (list,)),
    "chat_template": (str, list),
    "model_max_length": (int,),
    "response_template": (str, dict),
}
# bos_token and its kin, and any that a model names itself, such as user_token.
ROLE = re.compile(r"(?!(add|use|hf|auth|access|api|hub)_)\w+_token")


def with_added_tokens(
    vocabulary: Vocabulary, config: dict[str, Any], numbered: dict[str, Any], lines: list[str]
) -> Vocabulary:
    """Add the tokens that a folder's settings, its `numbered` table and its `lines` name."""
    ids = dict(vocabulary.ids)
    added = {token["content"]: token for token in vocabulary.spec["added_tokens"]}

    def add(content: str, number: int | None = None, **flags: bool) -> None:
        number = ids.get(content, max(ids.values()) + 1) if number is None else number
        if ids.setdefault(content, number) != number:
            raise damaged(vocabulary.origin, f"{content!r} has two ids in the tokenizer's files")
        added[content] = added.get(content, added_token(content, number)) | flags

    for content, number in numbered.items():
        add(content, expect(number, int))
    for number, token in expect(config.get("added_tokens_decoder") or {}, dict).items():
        content = expect(expect(token, dict)["content"], str)
        add(content, int(number), **{f: bool(token[f]) for f in FLAGS if f in token})
    additional = expect(config.get("additional_special_tokens") or [], list)
    extra = config.get("extra_special_tokens") or additional
    named = {**(extra if isinstance(extra, dict) else {}), **config}
    named = {k: v for k, v in named.items() if ROLE.fullmatch(k) and not isinstance(v, bool)}
    options = {**vocabulary.options, **{role: _text(token) for role, token in named.items()}}
    extra = [*additional, *extra.values()] if isinstance(extra, dict) else expect(extra, list)
    for token in (*named.values(), *extra):
        if isinstance(token, dict) and "added_tokens_decoder" not in config and _text(token):
            add(token["content"], **{f: bool(token[f]) for f in FLAGS if f in token})
    extra = [_text(token) for token in extra]
    roles = (token for role, token in options.items() if ROLE.fullmatch(role))
    for content in filter(None, (*lines, *roles, *extra)):
        add(content, special=True)

    options |= {
        key: config[key] for key, kinds in CARRIED.items() if type(config.get(key)) in kinds
    }
    if options.get("model_max_length", 1) < 1:
        del options["model_max_length"]
    if extra := list(filter(None, extra)):
        options["additional_special_tokens"] = extra
    # The library numbers added tokens afresh unless the model has them too.
    spec = {**vocabulary.spec, "added_tokens": sorted(added.values(), key=lambda t: t["id"])}
    if isinstance(spec["model"]["vocab"], dict):
        spec["model"] = spec["model"] | {"vocab": ids}
    return replace(vocabulary, spec=spec, options=options)


def with_ends(
    vocabulary: Vocabulary, config: dict[str, Any], usual: tuple[str | None, str | None]
) -> Vocabulary:
    """Put the tokens of the `usual` roles around every text, unless the settings say otherwise."""
    first, last = (
        vocabulary.options.get(own or role) if config.get(f"add_{role}", bool(own)) else None
        for own, role in zip(usual, ("bos_token", "eos_token"), strict=True)
    )
    return around_every_text(vocabulary, [first] if first else [], [last] if last else [])


def around_every_text(vocabulary: Vocabulary, before: list[str], after: list[str]) -> Vocabulary:
    """Put these tokens before and after every text."""
    if not (before or after):
        return vocabulary

    def around(text: str, type_id: int) -> list[dict[str, Any]]:
        first, last = ([("SpecialToken", token) for token in side] for side in (before, after))
        parts = (*first, ("Sequence", text), *last)
        return [{kind: {"id": name, "type_id": type_id}} for kind, name in parts]

    ids = vocabulary.ids
    template = {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in (*before, *after)},
    }
    return replace(
        vocabulary,
        kind="BPE" if vocabulary.kind == BYTE_LEVEL else vocabulary.kind,
        spec={**vocabulary.spec, "post_processor": template},
        ends=(tuple(ids[token] for token in before), tuple(ids[token] for token in after)),
    )


def _text(token: Any) -> str | None:
    content = token["content"] if isinstance(token, dict) else token
    if content is not None and not isinstance(content, str):
        raise ValueError("a special token is not a string")
    return content or None
