"""The one thing in the middle: a GPT-2 model under Hugging Face's names, whatever it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch

from hf_gpt2_port.tensors import LazyTensor, widest
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

GPT2_REPOSITORY = "openai-community/gpt2"
# As it is, and rounded up to a multiple of 64 or 128, as many trainers do for speed.
GPT2_ROWS = (GPT2_VOCAB_SIZE, 50304)
# Names are those of GPT2Model. Saving puts "transformer." before all but the heads.
EMBEDDING = "wte.weight"
LM_HEAD = "lm_head.weight"
SCORE = "score.weight"
HEADS = (LM_HEAD, SCORE)
DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
TOKEN_ROLES = ("bos_token", "eos_token", "pad_token")
NoteKind = Literal["steps", "dropped", "assumptions", "limits", "notices"]


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_inner: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of GPT2Model, in its order."""
        width, inner = self.n_embd, self.n_inner
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        layers = {f"h.{n}.{name}": s for n in range(self.n_layer) for name, s in block.items()}
        shapes: dict[str, tuple[int, ...]] = {
            EMBEDDING: (self.vocab_size, width),
            "wpe.weight": (self.n_positions, width),
        }
        for name, shape in (layers | {"ln_f": (width,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return shapes


@dataclass(frozen=True)
class Settings:
    """What shapes do not show, under GPT2Config's names."""

    n_head: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    embd_pdrop: float = 0.0
    attn_pdrop: float = 0.0
    resid_pdrop: float = 0.0

    @property
    def has_usual_attention_scale(self) -> bool:
        return self.scale_attn_weights and not self.scale_attn_by_inverse_layer_idx


@dataclass(frozen=True)
class Notes:
    """Sentences for the summary, the card and conversion.json. They hold no local path."""

    steps: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    # For the summary alone: these may name the user's folders and repositories.
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # for error messages only
    tensors: Mapping[str, LazyTensor]
    format: str = ""
    settings: Settings = Settings()
    # Until the source, the user or a run shows the activation, it is the trainer's usual one.
    is_activation_assumed: bool = True
    # What must be settled before converting: a whole message, by the flag that answers it.
    questions: Mapping[str, str] = field(default_factory=dict)
    # Tensors that stock GPT-2 has no place for, until they are folded in.
    unfolded: Mapping[str, LazyTensor] = field(default_factory=dict)
    # For each tensor with a LoRA adapter, what the adapter adds at a scale of one.
    lora: Mapping[str, LazyTensor] = field(default_factory=dict)
    lora_scale: float | None = None
    vocabulary: Vocabulary | None = None
    implies_gpt2_tokenizer: bool = False
    # Rows past the tokenizer's end that were trained as tokens, though their names are lost.
    nameless_tokens: int = 0
    default_padding: int | None = None
    added_rows: int = 0
    # Whether a classifier reads the very last position, padding included, as the book's does.
    reads_padding: bool = False
    padded_length: int | None = None
    # Further entries for config.json and generation_config.json.
    config: Mapping[str, Any] = field(default_factory=dict)
    generation: Mapping[str, Any] = field(default_factory=dict)
    notes: Notes = Notes()

    @property
    def sizes(self) -> Sizes:
        width, inner = self.tensors["h.0.mlp.c_fc.weight"].shape
        return Sizes(
            vocab_size=self.tensors[EMBEDDING].shape[0],
            n_positions=self.tensors["wpe.weight"].shape[0],
            n_embd=width,
            n_layer=sum(name.endswith(".ln_1.weight") for name in self.tensors),
            n_inner=inner,
        )

    @property
    def n_head(self) -> int:
        if self.settings.n_head is None:
            raise RuntimeError("the head count has not been resolved yet")
        return self.settings.n_head

    @property
    def head_name(self) -> str:
        return next((name for name in HEADS if name in self.tensors), EMBEDDING)

    @property
    def is_classifier(self) -> bool:
        return SCORE in self.tensors

    @property
    def trained_rows(self) -> int:
        return self.sizes.vocab_size - self.added_rows

    @property
    def token_count(self) -> int:
        """The rows that have a token, as far as is known."""
        if self.vocabulary:
            return self.vocabulary.size + self.nameless_tokens
        return GPT2_VOCAB_SIZE if self.implies_gpt2_tokenizer else self.trained_rows

    @property
    def dtype(self) -> torch.dtype:
        return widest(list(self.tensors.values()))

    def own_id(self, role: str, *, generating: bool = False) -> Any:
        """Return the id or ids that the source records for a role such as eos_token, if any.

        GPT2Config writes 50256 unless told otherwise, so that yields to the tokenizer's.
        """
        key, tokenizers = f"{role}_id", self.vocabulary and self.vocabulary.special_id(role)
        found = (self.generation if generating else {}).get(key, self.config.get(key))
        return None if found == GPT2_VOCAB_SIZE - 1 and tokenizers is not None else found

    def is_cast_of(self, original: "Checkpoint") -> bool:
        return any(t.dtype != self.tensors[name].dtype for name, t in original.tensors.items())

    def with_tensors(self, changed: Mapping[str, LazyTensor]) -> Self:
        return replace(self, tensors={**self.tensors, **changed})

    def with_settings(self, **changed: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changed))

    def asking(self, flag: str, question: str) -> Self:
        return replace(self, questions={flag: question, **self.questions})

    def answered(self, *flags: str) -> Self:
        return replace(self, questions={f: q for f, q in self.questions.items() if f not in flags})

    def noting(self, kind: NoteKind, note: str) -> Self:
        notes = replace(self.notes, **{kind: (*getattr(self.notes, kind), note)})
        return replace(self, notes=notes)


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else list(ids) if isinstance(ids, list) else [ids]


def stored_name(name: str) -> str:
    return name if name in HEADS else f"transformer.{name}"
