"""Settings that no stock trainer saves, under whatever name a fork or a user gave them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.pickles import Blob, fields
from hf_gpt2_port.containers.wrapped_settings import TRAINING_STATE, entries_of
from hf_gpt2_port.formats.toolkit.records import TRAINING, Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.tokenization.hf_files import is_tokenizer_json

MODELS_OWN = re.compile(r"(model|gpt2?|arch\w*)_?(conf(ig)?|cfg|args|kwargs|h?params)", re.I)
HELD_BY_MODULES = re.compile(r"conf(ig)?|cfg|args|hparams")
ONLY_IN_TRAINING = {"lr", "learning_rate", "batch_size", "epochs", "num_epochs", "max_iters"}
# A config.json with one of these keys is that of transformers or of Keras.
OTHER_LIBRARIES = {"model_type", "architectures", "class_name"}
SMALLEST_TABLE = 32
ANY_CONFIG = re.compile(r"conf(ig(uration)?)?|cfg|args|hparams|hyper_?param(eter)?s|settings", re.I)
# As str() or YAML would spell two settings.
SPELLED_OUT = re.compile(r"(\w['\"]?(=|: )\S.*?){2}", re.DOTALL)
UNREADABLE = "settings in a form that we cannot read"


def stray_records(source: Source, declared: Sequence[Record], own: Schema) -> list[Record]:
    """Find the settings, at any depth, that the format's `declared` records leave out."""
    seen = {id(record.values) for record in declared}

    def search(where: object, name: str, value: Any) -> Iterator[Record]:
        values = entries_of(value)
        if _is_unreadable(name, value):
            yield Record(where, {name: UNREADABLE}, Schema())
        if id(fields(value) or value) in seen or not values or TRAINING_STATE.search(name):
            return
        seen.add(id(fields(value) or value))
        if _is_table(values):
            return
        is_own = _is_models_own(name, value, own)
        yield Record(where, values, own if is_own else TRAINING)
        pending.extend((where, str(key), inner) for key, inner in values.items() if not is_own)

    loose = source.state.beside.items()
    plain = {key: value for key, value in loose if isinstance(value, str | int | float)}
    pending = list(_places(source, declared))
    found = (record for place in pending for record in search(*place))
    return [Record(source.origin, plain, TRAINING), *found]


def _places(source: Source, declared: Sequence[Record]) -> Iterator[tuple[object, str, Any]]:
    """Yield where settings could be, with the name and the value that is there."""
    attributes = (item for part in source.state.modules.values() for item in fields(part).items())
    held = ((key, value) for key, value in attributes if HELD_BY_MODULES.fullmatch(str(key)))
    for key, value in (*source.state.beside.items(), *held):
        yield f"{key} of {source.origin}", key, value
    for record in declared:
        if record.schema.is_training:
            yield from ((record.where, key, value) for key, value in record.undeclared())
    if not any(record.values for record in declared if not record.schema.is_training):
        config = source.json("config.json") if source.is_torch else {}
        if not config.keys() & OTHER_LIBRARIES:
            yield source.beside("config.json"), "config", config


def _is_unreadable(name: str, value: Any) -> bool:
    """Tell whether something is named as a config and has contents, but no keys that we can see."""
    if not (ANY_CONFIG.fullmatch(name) or MODELS_OWN.fullmatch(name)) or fields(value):
        return False
    if isinstance(value, Opaque):  # such as a named tuple
        return bool(value.args or value.elements or value.state)
    if isinstance(value, str):
        return bool(SPELLED_OUT.search(value[:1000]))
    is_numbers = isinstance(value, list | tuple) and any(type(each) is int for each in value)
    return is_numbers or isinstance(value, bytes | Blob | LazyTensor)


def _is_table(values: Mapping[Any, Any]) -> bool:
    """Tell a tokenizer or a state dict, whose keys may be any word, from settings."""
    if all(isinstance(value, LazyTensor) for value in values.values()):
        return True
    sides = (values.keys(), values.values())
    if is_tokenizer_json(values):  # it has words such as "normalizer"
        return True
    return len(values) > SMALLEST_TABLE and any(all(type(n) is int for n in s) for s in sides)


def _is_models_own(name: str, value: Any, own: Schema) -> bool:
    values: Mapping[Any, Any] = fields(value)
    kind = value.name.rpartition(".")[2] if isinstance(value, Opaque) else ""
    if not own.honoured:
        return False
    if MODELS_OWN.fullmatch(name) or MODELS_OWN.fullmatch(kind):
        return True
    return own.sizes_in(values) >= 3 and not values.keys() & ONLY_IN_TRAINING
