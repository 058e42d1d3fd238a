"""Explain why a script gave no model that fits the checkpoint."""

import inspect

from hf_gpt2_port.errors import CheckpointError, PortError, UsageError, some
from hf_gpt2_port.live.script.building import model_classes
from hf_gpt2_port.live.script.execution import Execution
from hf_gpt2_port.live.script.failures import PASS_ARGUMENTS
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.watching import Modules

MOST_LISTED = 3


def no_model(run: Execution, modules: Modules, origin: str) -> PortError:
    """Make the error: what failed, which modules were built, and how they differ."""
    file, journal = run.script.file.name, run.journal
    lines = [f"{file} built no model that fits {origin}."]
    lines += [f"It failed: {finding}. {advice}".strip() for finding, advice in journal.failures[:1]]
    # Those with no site were built by us, from the recorded settings.
    built = [module for module in modules.outermost() if modules.built_at(module)]
    nearest = sorted(built, key=lambda module: modules.fit(module).names_in_common)[::-1]
    for module in nearest[:MOST_LISTED]:
        lines.append(f"{type(module).__name__}, built at {modules.built_at(module)[0]}:")
        lines += [f"  {difference}" for difference in modules.fit(module).differences]
    if len(nearest) > MOST_LISTED:
        lines.append(f"Also built: {some([type(m).__name__ for m in nearest[MOST_LISTED:]], 5)}.")
    if journal.failures:
        return UsageError("\n  ".join(lines))
    if nearest and (advice := modules.fit(nearest[0]).advice):
        return CheckpointError("\n  ".join(lines), advice)
    if nearest:
        advice = f"Name the script that trained it, with the same settings. {PASS_ARGUMENTS}"
        return CheckpointError("\n  ".join(lines), advice)
    return UsageError("\n  ".join([*lines, *_what_it_defines(run)]))


def with_failures(error: UsageError, journal: Journal) -> UsageError:
    """Add the script's first failure, which may be why the expression could not be evaluated."""
    if not journal.failures:
        return error
    finding, advice = journal.failures[0]
    return UsageError(f"{error.finding}\n  Before that, the script failed: {finding}.", advice)


def _what_it_defines(run: Execution) -> list[str]:
    lines = [f"It was run {run.ending}, and built no module.", *run.journal.skipped[:1]]
    classes = model_classes(run.code)
    if not classes:
        return [*lines, f"Name your training script, or the file with your model. {PASS_ARGUMENTS}"]
    names = [name for name in inspect.signature(classes[0]).parameters if name != "kwargs"]
    call = f"{classes[0].__name__}({', '.join(f'{name}=...' for name in names)})"
    return [
        *lines,
        "The checkpoint does not record the settings that its classes need.",
        f"Name your training script, or write the call that builds the model, with your values for "
        f"the dots: --model '{run.names['__file__']}:{call}'",
    ]
