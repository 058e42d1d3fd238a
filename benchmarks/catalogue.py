"""Every job that is timed: each kind of source, and each command."""

from dataclasses import dataclass

REPOSITORY = "account/benchmark"


@dataclass(frozen=True)
class Floor:
    """What a job cannot avoid."""

    imports: str = "transformers"  # which only a command pays for
    copies: int = 1  # of the weights
    passes: int = 0  # of stock transformers over the whole context


@dataclass(frozen=True)
class Job:
    """A command, a call, or both. `{source}` is a generated folder of this `kind`."""

    name: str
    kind: str
    command: str | None = "convert -i {source} -o {out}"
    call: str = "convert('{source}', '{out}')"
    setup: str = ""
    floor: Floor = Floor()
    # Whether its memory grows with the model, or that of the server which it talks to.
    holds_model: bool = False


def converting(
    name: str, kind: str, floor: Floor = Floor(), path: str = "", **options: str | bool
) -> Job:
    """Return the conversion of a source, or of the file in it at `path`, with some options."""
    flags = [
        f"--{key}" if value is True else f"--{key} '{value}'" for key, value in options.items()
    ]
    keywords = [f", {key}={value!r}" for key, value in options.items()]
    return Job(
        f"convert {name}",
        kind,
        f"convert -i {{source}}{path} -o {{out}} {' '.join(flags)}",
        f"convert('{{source}}{path}', '{{out}}'{''.join(keywords)})",
        floor=floor,
    )


def exporting(target: str, imports: str = "torch") -> Job:
    """Return the export of a Hugging Face folder."""
    return Job(
        f"export to {target}",
        "safetensors",
        f"export -i {{source}} -o {{out}} --to {target}",
        f"export('{{source}}', '{{out}}', to='{target}')",
        floor=Floor(imports),
        holds_model=imports == "tensorflow",
    )


def matching(merges: int) -> Job:
    """Return the conversion of a Hugging Face folder with a tokenizer that is written by hand."""
    return Job(
        f"convert --tokenizer, a BPE of {merges:,} merges",
        "safetensors",
        f"convert -i {{source}} -o {{out}} --tokenizer 'benchmarks/own_tokenizer.py:Bpe({merges})'",
        "convert('{source}', '{out}', tokenizer=own)",
        f"from benchmarks.own_tokenizer import Bpe; own = Bpe({merges})",
    )


ONE_PASS = Floor(passes=1)
JOBS = [
    converting("transformer-lm", "transformer-lm"),
    converting("the torch file of 2019", "transformer-lm-2019"),
    converting("a compressed zip", "zip", Floor(copies=2), "/run.zip"),
    converting("OpenAI's TensorFlow", "openai-tf"),
    Job(
        "download",
        "openai-tf",
        "download 124M -o {out}",
        "download_and_load_gpt2('124M', '{out}')",
        floor=Floor("torch"),
        holds_model=True,
    ),
    converting("scratch to bfloat16", "scratch", dtype="bfloat16"),
    Job(
        "convert a state dict",
        "scratch",
        None,
        "convert(state, '{out}', n_head={heads})",
        "state = torch.load('{source}/model.pth')",
        holds_model=True,
    ),
    Job(
        "convert a live GPTModel",
        "scratch",
        None,
        "convert(module, '{out}')",
        "module = GPTModel.from_checkpoint('{source}')",
        ONE_PASS,
        holds_model=True,
    ),
    Job("load", "scratch", None, "load('{source}')", holds_model=True),
    Job(
        "GPTModel.from_checkpoint",
        "scratch",
        None,
        "GPTModel.from_checkpoint('{source}')",
        holds_model=True,
    ),
    Job(
        "convert --model, a training script",
        "own",
        "convert -i {source} -o {out} --model benchmarks/own_training.py -- '{sizes}'",
        "convert('{source}', '{out}', model='benchmarks/own_training.py', script_args=['{sizes}'])",
        floor=ONE_PASS,
        holds_model=True,
    ),
    converting("with no head count", "bare"),
    converting("nanoGPT, with AdamW's state", "nanogpt"),
    Job("inspect", "nanogpt", "inspect {source}", "inspect('{source}')", floor=Floor("torch", 0)),
    converting("with the trainer's loss", "validated", ONE_PASS),
    Job(
        "score 1,024 tokens",
        "validated",
        "score -i {source} --tokens {source}/data/noise/val.bin --max-tokens 1024",
        "score('{source}', tokens='{source}/data/noise/val.bin', max_tokens=1024)",
        floor=Floor("torch", 0, 2),  # one is for the trainer's loss
    ),
    converting("--all, two checkpoints", "run", Floor(copies=2), all=True),
    converting("Megatron's ranks", "megatron"),
    converting("fairseq", "fairseq"),
    converting("TransformerLens", "transformer-lens", activation="gelu_new"),
    converting("llm.c", "llmc"),
    converting("HDF5", "hdf5"),
    converting("Flax", "msgpack"),
    converting("a PEFT adapter", "peft"),
    converting("FSDP", "fsdp"),
    converting("ZeRO-3", "zero3"),
    converting("safetensors", "safetensors"),
    *map(matching, (5_000, 50_000)),
    Job(
        "verify",
        "safetensors",
        "verify -i {source} {source}",
        "verify('{source}', '{source}')",
        floor=Floor(copies=0),
    ),
    *map(exporting, ("nanogpt", "scratch", "llmc")),
    exporting("openai-tf", "tensorflow"),
    Job(
        "push",
        "safetensors",
        f"push {{source}} {REPOSITORY}",
        f"push('{{source}}', '{REPOSITORY}')",
        floor=Floor("huggingface_hub.hf_api"),
        holds_model=True,
    ),
    Job(
        "convert from the Hub",
        "safetensors",
        f"convert -i hf:{REPOSITORY}-source -o {{out}}",
        f"convert('hf:{REPOSITORY}-source', '{{out}}')",
        floor=Floor(copies=2),
        holds_model=True,
    ),
]
