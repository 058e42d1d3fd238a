"""Tell by its name whether a setting from training speaks of what the model computes.

Training settings are many, differ between runs and are nearly all harmless, so they cannot be
listed. These are the words that forks use for the few that are not.
"""

import math
import re
from typing import Any

from hf_gpt2_port.formats.toolkit.settings import named_activation
from hf_gpt2_port.model.activations import GELU_FORMS, canonical
from hf_gpt2_port.model.checkpoint import Draft

ACTIVATION = re.compile(
    r"((mlp|ffn?|hidden)_)?(activation|act|nonlinearity)(_(function|func|fn|type|name|layer))?"
)
EPSILON = re.compile(r"(layer_?norm|ln|norm)_eps(ilon)?")
PARTS = r"rope|rotary|alibi|xpos|rms_?norm|(swi|ge|re)_?glu|sinusoid\w*|post_?(layer_?)?(norm|ln)"
ATTENTION = r"attn|attention|att|qk|softmax"
SCALED = rf"{ATTENTION}|logits?|emb|embd|embed|embeddings?|resid|residual|input|output|width|depth"
FACTOR = r"scale|scaled|scaling|mult|multiplier|alpha|factor|temp|temperature"
OFF = (False, 0, -1, "", "none", "null", "false", "off", "no")
# The words in a name, and the values at which stock GPT-2 is meant. The first match decides.
RULES: list[tuple[str, tuple[Any, ...]]] = [
    (r"(inverse|by)_layer", OFF),
    (rf"scaled?_({ATTENTION})|({ATTENTION})_scal(e|ed|ing)", (True,)),
    (rf"({SCALED})_({FACTOR})|({FACTOR})_({SCALED})", (*OFF, 1.0)),
    (r"causal|scaled|pre_?(layer_?)?(norm|ln)|norm_first|final_(norm|ln)", (True,)),
    (r"(n|num)_experts?|moe_experts?", (*OFF, 1)),
    (rf"{PARTS}|nope|glu|gated|moe|mu_?p|soft_?cap\w*|relu2?|silu|swish|mish|sparsemax", OFF),
    (r"sliding|bidirectional|prefix_lm|deep_?norm|sandwich|re_?zero|qk_?(layer_?)?(norm|ln)", OFF),
    (r"gelu|value_residual|(share|shared|tie)_(layers|blocks)", OFF),
    (r"(n|num)_(loops|repeats|recurrences)", (*OFF, 1)),
    (rf"({ATTENTION}|local)_window|window_(size|{ATTENTION})|(?<=^_)window(?=_$)", OFF),
    (rf"(local|linear|sparse|diff)_({ATTENTION})|logits?_(cap|clip)|clip_qkv", OFF),
    (rf"parallel_({ATTENTION}|blocks?|residual|mlp|layers?)", OFF),
    (
        r"(?<=^_)(norm|normali[sz]ation)(?=_$)|(norm|ln|normali[sz]ation)_(type|layer|variant)",
        (True, "layernorm", "ln", "lnpre", "pre", "prenorm"),
    ),
    (r"(norm|ln)_(position|placement|style)", ("pre", "prenorm", "preln")),
    (r"(?<=^_)((use|with|no|disable)_)?(layer_?norm|ln|residuals?)(?=_$)", (True,)),
    (
        r"pos(ition(al|s)?)?_(emb\w*|enc\w*|type)|(abs|learned)_pos|(?<=^_)((use|no)_)?(pe|wpe)(?=_$)",
        (True, "learned", "learnable", "absolute", "learnedabsolute", "wpe"),
    ),
    (
        rf"({ATTENTION})_(type|variant|kind|pattern)",
        (
            "softmax",
            "causal",
            "full",
            "global",
            "dense",
            "standard",
            "default",
            "vanilla",
            "mha",
            "flash",
            "sdpa",
        ),
    ),
]
# A name with one of these words is about training, whatever else it has.
TRAINING = (
    r"lr|dropout|pdrop|init|loss|grad|gradient|optim\w*|adam\w*|decay|warmup|sched\w*|eval|log"
    r"|wandb|data(set)?|dir|path|file|project|run|exp|experiment|tags?|notes?|comment"
)


def words(key: object) -> str:
    """Spell a key in lower case, with underscores between its words."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|\W+", "_", str(key)).lower().strip("_")


def changes_arithmetic(key: object, value: Any, draft: Draft) -> bool:
    """Tell whether a setting, by its name and value, asks for what the checkpoint does not do."""
    name, settings = words(key), draft.settings
    if value is None or _has(name, TRAINING):
        return False
    if ACTIVATION.fullmatch(name):
        called, own = named_activation(value), canonical(settings.activation_function)
        return called != own and not (called == "gelu" and own in GELU_FORMS)
    if EPSILON.fullmatch(name):
        return bool(value != settings.layer_norm_epsilon)
    if re.fullmatch(rf"(({ATTENTION})_)?(scale|scaling)", name):
        return not _is_usual_scale(value, draft)
    if isinstance(value, str):
        if _has(words(value), PARTS) and not name.endswith("name"):
            return True
        value = re.sub(r"[\W_]", "", value.lower())
    elif isinstance(value, bool) and re.match(r"(no|disable)_", name):
        value = not value
    return next((not _is_among(value, stock) for rule, stock in RULES if _has(name, rule)), False)


def _has(name: str, pattern: str) -> bool:
    return bool(re.search(rf"_({pattern})_", f"_{name}_"))


def _is_among(value: Any, stock: tuple[Any, ...]) -> bool:
    if isinstance(value, bool):  # True == 1, but a switch that is on is no factor of one
        return any(value is each for each in stock)
    return isinstance(value, int | float | str) and value in stock


def _is_usual_scale(value: Any, draft: Draft) -> bool:
    """Tell whether a value is the root of the head size, its inverse, or a switch for it."""
    heads = draft.n_head
    if not isinstance(value, float) or not heads:
        return value is True
    root = math.sqrt(draft.sizes.n_embd / heads)
    return math.isclose(value, root) or math.isclose(value, 1 / root)
