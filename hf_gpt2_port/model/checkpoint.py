"""The one thing in the middle: a GPT-2 model under Hugging Face's names, whatever it came from.

A format returns a Draft, with what its source leaves open. Resolving that gives a Checkpoint.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self, TypeVar

import torch

from hf_gpt2_port.errors import ask
from hf_gpt2_port.model.tensors import Tensors, widest
from hf_gpt2_port.model.training import Training
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

GPT2_REPOSITORY = "openai-community/gpt2"
# Names are those of GPT2Model. Saving puts "transformer." before all but the heads.
EMBEDDING = "wte.weight"
LM_HEAD = "lm_head.weight"
SCORE = "score.weight"
HEADS = (LM_HEAD, SCORE)
# Tensors that some trainers have and GPT-2 has no place for. They are folded into the others.
HEAD_BIAS = "lm_head.bias"
PROJECTIONS = ("in_proj.weight", "in_proj.bias", "out_proj.weight", "out_proj.bias")
LORA = ".lora"  # after a tensor's name: what an adapter adds to it, at a scale of one
# The masks that transformers once stored. The leading dot matters: c_attn.bias is a real bias.
MASKS = r"\.attn\.(bias|masked_bias)$"
DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
TOKEN_ROLES = ("bos_token", "eos_token", "pad_token")
NoteKind = Literal["steps", "dropped", "assumptions", "limits", "notices"]


@dataclass(frozen=True)
class Sizes:
    """What the tensors' shapes show, under GPT2Config's names."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_inner: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of every tensor of GPT2Model, in its order."""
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
    """What shapes do not show, besides the head count, under GPT2Config's names."""

    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    embd_pdrop: float = 0.0
    attn_pdrop: float = 0.0
    resid_pdrop: float = 0.0

    @property
    def has_usual_attention_scale(self) -> bool:
        """Whether scores are divided by the root of the head size, and by nothing else."""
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
class Sample:
    """An input, and what a live module returns for its last positions."""

    ids: torch.Tensor
    output: torch.Tensor
    is_logits: bool  # and not the last hidden state
    columns: slice  # those that were kept


@dataclass(frozen=True)
class Proof:
    """What a live module was run on, and how far the reference pass is from it."""

    samples: list[Sample]
    error: float


@dataclass(frozen=True, kw_only=True)
class BaseCheckpoint:
    """What a Draft and a Checkpoint have in common."""

    origin: str  # for error messages only
    format: str = ""
    tensors: Tensors
    n_head: int | None
    settings: Settings = Settings()
    lora_scale: float | None = None
    vocabulary: Vocabulary | None = None
    implies_gpt2_tokenizer: bool = False
    # Whether a classifier reads the very last position, padding included, as the book's does.
    reads_padding: bool = False
    padded_length: int | None = None
    # Further entries for config.json and generation_config.json.
    config: Mapping[str, Any] = field(default_factory=dict)
    generation: Mapping[str, Any] = field(default_factory=dict)
    notes: Notes = Notes()
    proof: Proof | None = None
    training: Training = field(default_factory=Training)
    # Whether --rename gave the tensors their roles, so that no trainer's table vouches for them.
    is_renamed: bool = False
    # What measuring a loss has shown, under a report's names.
    losses: Mapping[str, float] = field(default_factory=dict)

    @property
    def sizes(self) -> Sizes:
        """The sizes that the tensors have."""
        width, inner = self.tensors["h.0.mlp.c_fc.weight"].shape
        return Sizes(
            vocab_size=self.tensors[EMBEDDING].shape[0],
            n_positions=self.tensors["wpe.weight"].shape[0],
            n_embd=width,
            n_layer=sum(name.endswith(".ln_1.weight") for name in self.tensors),
            n_inner=inner,
        )

    @property
    def architecture(self) -> dict[str, Any]:
        """The sizes, the head count and the settings, under GPT2Config's names."""
        return asdict(self.sizes) | {"n_head": self.n_head} | asdict(self.settings)

    @property
    def head_name(self) -> str:
        """The tensor that makes the logits, which is the embedding if the head is tied."""
        return next((name for name in HEADS if name in self.tensors), EMBEDDING)

    @property
    def is_classifier(self) -> bool:
        """Whether the head scores classes, and not tokens."""
        return SCORE in self.tensors

    @property
    def trained_rows(self) -> int:
        """The rows of the embedding that came from the source."""
        return self.sizes.vocab_size

    @property
    def token_count(self) -> int:
        """The rows that have a token, as far as is known."""
        if self.vocabulary:
            return self.vocabulary.size + self.vocabulary.nameless
        return GPT2_VOCAB_SIZE if self.implies_gpt2_tokenizer else self.trained_rows

    @property
    def parameters(self) -> int:
        """The number of values in all the tensors."""
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that holds every tensor exactly."""
        return widest(list(self.tensors.values()))

    @property
    def measured(self) -> dict[str, float]:
        """What running a live module and measuring losses have shown, under a report's names."""
        return {**({"module_error": self.proof.error} if self.proof else {}), **self.losses}

    def own_id(self, role: str, *, generating: bool = False) -> Any:
        """Return the id or ids that the source records for a role such as eos_token, if any.

        GPT2Config writes 50256 unless told otherwise, so that yields to the tokenizer's.
        """
        key, tokenizers = f"{role}_id", self.vocabulary and self.vocabulary.special_id(role)
        found = (self.generation if generating else {}).get(key, self.config.get(key))
        return None if found == GPT2_VOCAB_SIZE - 1 and tokenizers is not None else found

    def with_tensors(self, changed: Tensors) -> Self:
        """Return a copy with these tensors added or replaced."""
        return replace(self, tensors={**self.tensors, **changed})

    def with_settings(self, **changed: Any) -> Self:
        """Return a copy with these settings changed."""
        return replace(self, settings=replace(self.settings, **changed))

    def with_losses(self, **measured: float) -> Self:
        """Return a copy with more of what was measured."""
        return replace(self, losses={**self.losses, **measured})

    def noting(self, kind: NoteKind, *added: str) -> Self:
        """Return a copy with more notes of this kind."""
        notes = replace(self.notes, **{kind: (*getattr(self.notes, kind), *added)})
        return replace(self, notes=notes)


@dataclass(frozen=True, kw_only=True)
class Checkpoint(BaseCheckpoint):
    """A model that stock GPT-2 computes as it stands. Nothing about it is open."""

    n_head: int
    added_rows: int = 0  # of padding, at the end of the vocabulary

    @property
    def trained_rows(self) -> int:
        """The rows of the embedding, less the padding that we added."""
        return self.sizes.vocab_size - self.added_rows

    def is_cast_of(self, original: "Checkpoint") -> bool:
        """Tell whether any tensor has another dtype than in `original`."""
        return any(t.dtype != self.tensors[name].dtype for name, t in original.tensors.items())


@dataclass(frozen=True, kw_only=True)
class Draft(BaseCheckpoint):
    """A model as its source gives it, with all that is still to be settled."""

    n_head: int | None = None
    # What only the user can settle: a whole message, by the flag that answers it.
    questions: Mapping[str, str] = field(default_factory=dict)
    # Until the source, the user or a run shows the activation, it is the trainer's usual one.
    is_activation_assumed: bool = True
    # Tensors that stock GPT-2 has no place for, until they are folded in.
    unfolded: Tensors = field(default_factory=dict)
    # The rows to pad the vocabulary to, unless the user says otherwise.
    default_padding: int = 0

    @property
    def has_lora(self) -> bool:
        """Whether any tensor has an adapter that is still to be folded in."""
        return any(name.endswith(LORA) for name in self.unfolded)

    def asking(self, flag: str, question: str) -> Self:
        """Open a question, unless one with that flag is open already."""
        return replace(self, questions={flag: question, **self.questions})

    def answered(self, *flags: str) -> Self:
        """Close the questions that these flags answer."""
        return replace(self, questions={f: q for f, q in self.questions.items() if f not in flags})

    def finished(self) -> Checkpoint:
        """Return the Checkpoint, or raise all the open questions."""
        ask(self.questions)
        return self.trial(self.n_head)

    def trial(self, n_head: int | None) -> Checkpoint:
        """Return what the Checkpoint would be with this head count, for a test run."""
        if self.unfolded or n_head is None:
            raise RuntimeError("a draft needs its folds and a head count first")
        shared = {each.name: getattr(self, each.name) for each in fields(BaseCheckpoint)}
        shared["n_head"] = n_head
        return Checkpoint(**shared)


AnyCheckpoint = TypeVar("AnyCheckpoint", bound=BaseCheckpoint)


def as_list(ids: int | list[int] | None) -> list[int]:
    """Return a config's id, ids or None as a list."""
    return [] if ids is None else list(ids) if isinstance(ids, list) else [ids]


def stored_name(name: str) -> str:
    """Return a tensor's name in a saved model."""
    return name if name in HEADS else f"transformer.{name}"
