"""Run the user's script in a child process, and again if other circumstances could help."""

import re
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cloudpickle

from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.errors import NEED_LESS, OutOfMemoryError, UsageError
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.live.guard.child import Child, started
from hf_gpt2_port.live.script.script import Known, Script
from hf_gpt2_port.options import DEFAULT_TIME_LIMIT, PathLike, ReadOptions, names_code, parse_code
from hf_gpt2_port.plumbing.paths import user_path
from hf_gpt2_port.sources import handover
from hf_gpt2_port.sources.handover import Answer, Job, Weights
from hf_gpt2_port.sources.recorded import what_is_known
from hf_gpt2_port.tokenization.wanted import ScriptsTokenizer, Wanted, wanted_for

MOST_RUNS = 3
# What an error holds if the script insists on a GPU.
ABOUT_DEVICES = re.compile(r"cuda|gpu|AssertionError|SystemExit|exited", re.IGNORECASE)


def run_script(source: Source, model: PathLike, known: Known, options: ReadOptions) -> Answer:
    """Return the best answer that the script gives. `options` are those for reading its module."""
    files = [path.absolute() for path in source.files.paths]
    scripts, answers = [_named_script(source, model, "--model", known)], list[Answer]()
    weights, allow_network = _weights(source), bool(source.options.get("allow_network"))
    tokenizer = _tokenizer_to_seek(source, scripts[0].file)
    for script in scripts:
        job = Job(
            script, known, options, _exchange(source), weights, files, allow_network, tokenizer
        )
        answer = _run("script_child", job)
        # Of equals the first counts, unless it ran in a folder that lacked the script's files.
        answers.insert(len(answers) if script.folder == scripts[0].folder else 0, answer)
        if not _is_settled(answer, known) and len(scripts) < MOST_RUNS:
            scripts += [s for s in _variations(script, answer, known) if s not in scripts][:1]
    best = max(answers, key=lambda answer: _merit(answer, known))
    if best.error:
        raise best.error
    return best


def run_tokenizer_file(source: Source, rows: int) -> ScriptsTokenizer:
    """Run the file that --tokenizer names, for a model with so many rows."""
    options, known = source.options, what_is_known(source, [])
    files = [path.absolute() for path in source.files.paths]
    script = _named_script(source, options["tokenizer"], "--tokenizer", known)
    if names_code(options.get("model")):  # the arguments are that script's
        script = replace(script, arguments=[])
    wanted = script.expression, wanted_for(options, rows)
    allow_network = bool(options.get("allow_network"))

    def run(script: Script) -> Answer:
        job = Job(script, known, {}, _exchange(source), None, files, allow_network, wanted)
        return _run("tokenizer_child", job)

    answer = run(script)
    if answer.has_failed or answer.error:
        answer = next(map(run, _in_other_folders(script, answer)), answer)
    if answer.error:
        raise answer.error
    return answer.tokenizer


def _tokenizer_to_seek(source: Source, file: Path) -> tuple[str | None, Wanted] | None:
    """Say what the run of --model is to look for, unless --tokenizer names something else."""
    given, expression = source.options.get("tokenizer"), None
    if names_code(given):
        name, expression = parse_code(given, "--tokenizer")
        given = None if user_path(name).resolve() == file else given
    return (expression, wanted_for(source.options, 0)) if given in (None, "") else None


def _named_script(source: Source, given: PathLike, flag: str, known: Known) -> Script:
    name, expression = parse_code(given, flag)
    path, options = user_path(name), source.options
    if not path.is_file():
        raise UsageError(
            f"{path} is not a file. Pass {flag} the script that defines the {flag[2:]}."
        )
    file = source.files.use(path).resolve()
    folder = file.parent if file.suffix.lower() == ".ipynb" else Path.cwd()
    arguments = [str(each) for each in options.get("script_args") or ()]
    limit = options.get("time_limit") or DEFAULT_TIME_LIMIT
    return Script(file, expression, arguments, limit, Path.cwd(), folder, known.saved_from)


def _exchange(source: Source) -> Path:
    return Path(tempfile.mkdtemp(dir=source.files.scratch)).resolve()


def _weights(source: Source) -> Weights:
    """Name the checkpoint's file. One that is only in memory is written to a file first."""
    keys = {name: key for key, name in source.names.items() if name}
    if source.path:
        return Weights(source.path.absolute(), source.options.get("weights"), keys)
    file = Path(tempfile.mkdtemp(dir=source.files.scratch), "weights.pt").absolute()
    save_torch({"state_dict": source.state.tensors}, file)
    return Weights(file, None, keys)


def _run(module: str, job: Job) -> Answer:
    try:
        pickled = cloudpickle.dumps(job)  # unlike pickle, it can send the lambda in call=
    except Exception as error:
        advice = "Build the module yourself, and pass that as model=."
        raise UsageError(f"call= cannot be sent to another process ({error}).", advice) from error
    with started(f"hf_gpt2_port.sources.{module}") as child:
        status = child.run(pickled)
        if status or not (job.exchange / handover.ANSWER).is_file():
            raise _ended_early(job.script, status, child)
    return handover.read_answer(job.exchange / handover.ANSWER)


def _ended_early(script: Script, status: int, child: Child) -> Exception:
    """Make the error for a child that left no answer."""
    name, errors = script.file.name, child.errors
    if "Timeout (" in errors:
        line = re.search(rf'{re.escape(name)}(, cell \d+)?", line (\d+)', errors)
        place = f"{name}{line[1] or ''}, line {line[2]}" if line else name
        return UsageError(
            f"{place} ran past its time limit. If it needs longer, raise --time-limit."
        )
    if status == -getattr(signal, "SIGKILL", 9):
        return OutOfMemoryError(
            f"The system ended {name}, as it does when memory runs out.", NEED_LESS
        )
    if status >= 0 and "Traceback (most recent call last)" in errors:
        return RuntimeError(f"The process that ran {name} failed. Please report this.\n{errors}")
    last = errors.strip().rpartition("\n")[2][:200]
    finding = f"{name} ended its process, with status {status}, before it reached the model."
    return UsageError(f"{finding} {last}".strip(), "Check that it runs with Python itself.")


def _is_settled(answer: Answer, known: Known) -> bool:
    if answer.draft is None or answer.has_failed:
        return False
    return known.allows(answer.draft.n_head) if known.n_head else not answer.doubts


def _merit(answer: Answer, known: Known) -> tuple[bool, ...]:
    has_model = answer.draft is not None
    has_its_heads = answer.draft is not None and known.allows(answer.draft.n_head)
    return has_its_heads, has_model, not answer.doubts, not answer.has_failed


def _in_other_folders(script: Script, answer: Answer) -> Iterator[Script]:
    """Yield the script in each folder that has a file which it looked for in vain."""
    for folder in script.own_folders:
        places = (folder / path for path in answer.missed_paths)
        if folder != script.folder and any(map(Path.exists, places)):
            yield replace(script, folder=folder)


def _variations(script: Script, answer: Answer, known: Known) -> Iterator[Script]:
    """Yield the other circumstances that an unsettled run points to."""
    yield from _in_other_folders(script, answer)
    has_other_heads = answer.draft is not None and not known.allows(answer.draft.n_head)
    if answer.is_out_of_order and (has_other_heads or answer.has_failed or answer.error):
        yield replace(script, follows_counts=True)
    if answer.asked_for_device and script.device != "cpu":
        if has_other_heads or answer.has_failed or answer.error:
            yield replace(script, device="cpu")
    elif answer.asked_for_device and (has_other_heads or ABOUT_DEVICES.search(str(answer.error))):
        yield replace(script, device="cuda")
