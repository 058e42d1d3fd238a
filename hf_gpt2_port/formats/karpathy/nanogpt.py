"""karpathy/nanoGPT: GPT-2's names in nn.Linear layout, with the erf GELU."""

import pickle
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.sniffing import Kind
from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.formats.karpathy import evidence
from hf_gpt2_port.formats.toolkit import gpt2_names
from hf_gpt2_port.formats.toolkit.export import Export, without_unused_biases
from hf_gpt2_port.formats.toolkit.format import Format, RunFiles, if_rounded_rows
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.formats.toolkit.settings import asking_for_activation
from hf_gpt2_port.formats.toolkit.source import Source, meanings
from hf_gpt2_port.formats.toolkit.training import NO_LOSS_YET, saved_training
from hf_gpt2_port.model.checkpoint import DROPOUTS, LM_HEAD, Checkpoint, Draft
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.training import Training, Validation
from hf_gpt2_port.model.vocabulary import CHARACTERS, GPT2_VOCAB_SIZE, Vocabulary
from hf_gpt2_port.tokenization.characters import OUR_TOKENS
from hf_gpt2_port.tokenization.saved_data import saved_in_file

SCHEMA = Schema(evidence.KEYS | dict.fromkeys(DROPOUTS, "dropout"), harmless="bias")
# All but vocab_size, which its first versions did not record.
RECORDED_SIZES = 4
DATASET = "exported"
LOSS = "best_val_loss"
# train.py's defaults. On resuming, these replace its own, except for the scheduled learning rate.
# On a GPU it builds a fused optimizer, to which GradScaler passes what only a fused step accepts.
ADAMW = {"lr": 6e-4, "betas": (0.9, 0.95), "eps": 1e-8, "fused": True}
WEIGHT_DECAY = 0.1


def _claims(source: Source) -> bool:
    if not evidence.has_their_names(source):
        return False
    seen = evidence.gather(source)
    if seen.model_args or "bias" in seen.config or not seen.has_biases:
        return True
    return (seen.is_tied or not seen.has_masks) and not seen.has_settings


def _read(source: Source) -> Draft:
    draft = FORMAT.read_tables(source)
    seen = evidence.gather(source)
    arguments = seen.model_args or seen.config
    if arguments.get("bias") is True and not seen.has_biases:
        raise CheckpointError(
            f"{source.origin} says bias=True, but has no biases. Use a complete checkpoint."
        )
    if SCHEMA.sizes_in(seen.model_args) < RECORDED_SIZES:
        draft = evidence.asking_if_copied(draft, source, "nanoGPT")
    # The bias argument came in January 2023, the erf GELU in May, and torch 2.1 in October.
    if arguments and "bias" not in arguments and seen.has_biases:
        return draft.with_settings(activation_function="gelu_new")
    is_trainers_own_file = "bias" in arguments or source.state.kind is Kind.ZIP
    if source.state.has_byteorder or not is_trainers_own_file:
        return draft
    return asking_for_activation(
        draft,
        f"{source.origin} does not show whether its nanoGPT is from before 17 May 2023, with the "
        "tanh GELU (a function new_gelu in model.py), or from later, with the erf one.",
    )


def _records(source: Source) -> list[Record]:
    seen = evidence.gather(source)
    entry = "model_args" if seen.model_args else "config"
    return [Record(f"{entry} of {source.origin}", seen.model_args or seen.config, SCHEMA)]


def _expression(source: Source) -> str | None:
    settings = "model_args" if source.entry("model_args") else "config"
    return f"model.py:GPT(GPTConfig(**{settings}))" if source.entry(settings) else None


def _in_dataset(source: Source, name: str) -> list[Path]:
    """Find a file in data/<dataset>/ of the checkout that holds the output."""
    config = source.entry("config")
    dataset, out_dir = config.get("dataset"), config.get("out_dir")
    found = []
    for folder in source.folders if isinstance(dataset, str) else ():
        typed = Path(out_dir) if isinstance(out_dir, str) else None
        checkouts = [p for p in folder.parents if folder.relative_to(p) == typed]
        found += meanings(f"data/{dataset}/{name}", [*checkouts, folder.parent, folder])
    return [path for path in found if path.parent.name == Path(str(dataset)).name]


def _training(source: Source, draft: Draft) -> Training:
    """Find val.bin. Whenever train.py saves, best_val_loss is what it has just measured."""
    training, config = saved_training(source), source.entry("config")
    sizes: list[Any] = [config.get(key) for key in ("block_size", "eval_iters", "batch_size")]
    if LOSS not in training.recorded or not all(type(n) is int and n > 0 for n in sizes):
        return training
    context, batches, batch_size = sizes
    paths = _in_dataset(source, "val.bin")
    found = (Validation(LOSS, path, context + 1, batches * batch_size) for path in paths)
    return replace(training, validation=next(found, None))


def _tokenizer(source: Source, draft: Draft) -> Vocabulary | None:
    own = _in_dataset(source, "meta.pkl")
    found = [path, *own] if (path := source.beside("meta.pkl")) else own
    if not found:
        return None
    saved, rows = saved_in_file(found[0], source.files), draft.sizes.vocab_size
    if not (tables := saved.fitting(rows) or saved.largest()):
        return None  # the data came from a tokenizer of the user's own
    vocabulary = replace(saved.vocabulary(tables, source.split_pattern), origin=found[0].name)
    began_as_gpt2 = rows == GPT2_VOCAB_SIZE and found[0] in own  # such a run keeps its rows
    if vocabulary.size < rows and not began_as_gpt2:
        raise CheckpointError(
            f"{found[0]} has {vocabulary.size:,} tokens, but {source.origin} has {rows:,} "
            "rows. Name the meta.pkl that it was trained with in --tokenizer, or pass "
            "--no-tokenizer."
        )
    return replace(vocabulary, is_named=began_as_gpt2)


def _write(checkpoint: Checkpoint, path: Path) -> None:
    tensors = without_unused_biases(checkpoint.tensors, ".bias")
    state = gpt2_names.LINEAR[0].to_native(tensors)
    saved = {
        "model": state | {LM_HEAD: state["transformer.wte.weight"]},
        "optimizer": _fresh_optimizer(list(state.values())),
        "model_args": SCHEMA.values_of(checkpoint) | {"bias": tensors is checkpoint.tensors},
        "iter_num": 0,
        LOSS: NO_LOSS_YET,
        "config": {},
    }
    if characters := _characters(checkpoint):
        saved["config"] = {"dataset": DATASET}
        table = {
            "vocab_size": len(characters),
            "stoi": characters,
            "itos": {n: c for c, n in characters.items()},
        }
        path.with_name("meta.pkl").write_bytes(pickle.dumps(table))
    save_torch(saved, path)


def _instructions(checkpoint: Checkpoint, path: Path) -> str:
    folder = shlex.quote(str(path.parent.absolute()))
    lines = ["# in a checkout of nanoGPT, which loads the file by the name ckpt.pt"]
    if _characters(checkpoint):
        lines.append(f"mkdir -p data/{DATASET} && cp {folder}/meta.pkl data/{DATASET}/")
    resume = f"--init_from=resume --out_dir={folder}"
    block = checkpoint.sizes.n_positions
    lines.append(f"python sample.py {resume}")
    lines.append(f"python train.py {resume} --block_size={block} --dataset=YOURS")
    return "\n".join(lines)


def _characters(checkpoint: Checkpoint) -> dict[str, int]:
    vocabulary = checkpoint.vocabulary
    if vocabulary is None or vocabulary.kind != CHARACTERS:
        return {}
    tokens = vocabulary.ids.items()
    return {token: n for token, n in tokens if len(token) == 1 or token in OUR_TOKENS}


def _fresh_optimizer(parameters: list[LazyTensor]) -> dict[str, Any]:
    """Return AdamW's empty state, with nanoGPT's two groups: the matrices, and the vectors."""
    matrices = sum(len(parameter.shape) >= 2 for parameter in parameters)
    groups = [(range(matrices), WEIGHT_DECAY), (range(matrices, len(parameters)), 0.0)]
    return {
        "state": {},
        "param_groups": [
            ADAMW | {"params": list(ids), "weight_decay": decay} for ids, decay in groups
        ],
    }


FORMAT: Format = Format(
    "nanogpt",
    gpt2_names.LINEAR,
    activation="gelu",
    claims=_claims,
    read=_read,
    records=_records,
    schema=SCHEMA,
    tokenizer=_tokenizer,
    assumes_gpt2_tokenizer=if_rounded_rows,
    run_files=RunFiles("nanogpt", [r"ckpt\.pt"]),
    training=_training,
    activation_classes=(),
    expression=_expression,
    export=Export("ckpt.pt", _write, _instructions, tokenizer_kind=CHARACTERS),
)
