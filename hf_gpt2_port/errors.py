"""Every error that the package raises on purpose."""

import errno
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EIO, errno.EMFILE)
# What a mistake in a program raises.
MISTAKES = (TypeError, AttributeError, NameError, AssertionError, ImportError)
# How torch, C++, Rust, threads and the loader of libraries say it.
NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|Cannot allocate memory|bad_alloc|\(os error (12|1455)\)|"
    r"can't start new thread|failed to map segment"
)
NEED_LESS = (
    "Close other programs, or raise the process's limit; one on address space (ulimit -v) must "
    "also hold the files, which are mapped. To convert in less, lower --max-shard-size. Running "
    "a model's own code, loading it and exporting to openai-tf need all of it at once."
)
# The gaps in RUN_IT, which a session fills in as far as it can.
ANY_SOURCE, ANY_OUTPUT, ANY_MODEL = "-i CKPT", "-o OUT", "--model YOUR_SCRIPT.py"
# The one way to convert a fork that cannot be wrong, so it comes first wherever one is suspected.
RUN_IT = (
    "Name its code, which is then run to prove the result:\n"
    f"    gpt2-port convert {ANY_SOURCE} {ANY_OUTPUT} {ANY_MODEL}"
)
MERGE_IT = (
    "Merge it with the library that trained it (in peft, merge_and_unload()), and convert the "
    "result."
)
USE_THE_ORIGINAL = "Convert the checkpoint that it was made from."
# The way in for any tokenizer that we cannot read. It ends a sentence.
NAME_ITS_CODE = (
    "name the tokenizer's code, which is then run and matched: pass --tokenizer "
    "'tok.py:tokenizer' with your own file and expression. To convert the weights alone, pass "
    "--no-tokenizer."
)
REPLACE_IT = "Pass an equivalent tokenizer.json with --tokenizer, or pass --no-tokenizer."


class PortError(Exception):
    """The base of them all. Its message names the file, the cause and the next step.

    `finding` is the message without `advice`, for a caller that knows a better next step.
    """

    def __init__(self, finding: str, advice: str = "") -> None:
        separator = "\n  " if "\n" in finding else " "
        super().__init__(separator.join(filter(None, [finding, advice])))
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        """Be pickled with the finished message, whatever arguments a subclass takes."""
        return _restored, (type(self), str(self)), vars(self)


def _restored(kind: type[PortError], message: str) -> PortError:
    error = Exception.__new__(kind)
    error.args = (message,)
    return error


class UsageError(PortError, ValueError):
    """An argument is wrong, or does not suit this model."""


class CheckpointError(PortError):
    """The source is damaged, ambiguous, or not a model that stock GPT-2 can compute."""


class MissingSettingError(CheckpointError):
    """The source leaves something open that only the user can settle, with a flag."""


class OutputError(PortError):
    """The destination cannot be written."""


class NetworkError(PortError):
    """A download or an upload failed."""


class OutOfMemoryError(PortError, MemoryError):
    """The system would not give the process more memory."""


class VerificationError(PortError):
    """A folder does not match its checkpoint. `problems` has one line for each difference."""

    def __init__(self, headline: str, problems: Sequence[str] = ()) -> None:
        super().__init__("\n  - ".join([headline, *problems]))
        self.problems = list(problems)


class IncompleteRunError(PortError):
    """Some checkpoints of a run were not converted. `run` has what became of each."""

    def __init__(self, finding: str, run: Any = None) -> None:
        super().__init__(finding)
        self.run = run


def ask(questions: Mapping[str, str]) -> None:
    """Raise all of these questions at once, if there are any."""
    if questions:
        raise MissingSettingError("\n".join(questions.values()))


def damaged(file: object, cause: str) -> CheckpointError:
    """Make the error for a file that is not as its writer left it."""
    return CheckpointError(f"{file} is damaged: {cause}.", "Copy or download it again.")


def foreign_rank(file: object, cause: str) -> CheckpointError:
    """Make the error for one rank's file that does not go with the others."""
    return CheckpointError(
        f"{file} is damaged or is from another save: {cause}.",
        "Copy the files of all ranks of one save, and no others, into one folder.",
    )


def not_utf8(file: object) -> CheckpointError:
    """Make the error for a text in another encoding."""
    return CheckpointError(f"{file} is not UTF-8 text.", "Save it again as UTF-8.")


def not_gpt2(file: object, seen: str) -> CheckpointError:
    """Make the error for a model with a feature that stock GPT-2 lacks."""
    return CheckpointError(
        f"{file} has {seen}, which stock GPT-2 cannot compute. "
        "Use a converter for that architecture."
    )


def named_like(file: object, seen: str) -> CheckpointError:
    """Make the error for names that suggest such a feature, which only running could rule out."""
    return CheckpointError(
        f"{file} seems to have {seen}, which stock GPT-2 cannot compute.",
        f"If only the names are alike: {RUN_IT}\n"
        "  Otherwise, use a converter for that architecture.",
    )


def unsupported(file: object, variant: str, next_step: str) -> CheckpointError:
    """Make the error for a variant that we recognise and do not read."""
    return CheckpointError(f"{file} is {variant}, which is not supported.", next_step)


def causes(
    error: BaseException | None, since: BaseException | None = None
) -> Iterator[BaseException]:
    """Yield an error and those that led to it, even where it was raised `from None`.

    `since` is one that the caller was already handling, which is no cause of ours.
    """
    seen = {id(since)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def first_line(error: BaseException, limit: int = 160) -> str:
    """Return as much of a library's error as a message has room for."""
    return str(error).partition("\n")[0][:limit]


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error is the system's refusal of memory, in any library's words."""
    is_refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    is_said = not isinstance(error, PortError) and NO_MEMORY.search(str(error))
    return bool(is_refused or is_said or isinstance(error, MemoryError))


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Report running out of memory as that, whatever it has been taken for on the way."""
    earlier = sys.exception()
    try:
        yield
    except OutOfMemoryError:
        raise
    except Exception as error:
        if any(map(is_out_of_memory, causes(error, earlier))):
            raise OutOfMemoryError("There is not enough memory.", NEED_LESS) from error
        raise


@contextmanager
def parsing(file: object, what: str) -> Iterator[None]:
    """Report what a parser of untrusted bytes trips over as damage to the file.

    Our own parsers raise a ValueError or a LookupError for that, and never one of the MISTAKES.
    """
    try:
        yield
    except (PortError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in a Rust library is not an Exception
        if isinstance(error, OSError) and error.errno in DISK_TROUBLE:
            raise
        if is_out_of_memory(error):  # as damage, a search would pass the file over
            raise MemoryError from error
        if isinstance(error, MISTAKES) and not _is_from_a_library(error):
            raise
        detail = first_line(error) or type(error).__name__
        raise damaged(file, f"it is truncated or is not {what} ({detail})") from error


def _is_from_a_library(error: BaseException) -> bool:
    """Tell whether an error was raised in the standard library, or in another installed package."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = sys.modules.get(str(frame.f_globals.get("__name__")).partition(".")[0])
    name, file = getattr(module, "__name__", ""), str(getattr(module, "__file__", ""))
    return name in sys.stdlib_module_names or (name != __package__ and "-packages" in file)


def some(names: Sequence[str], limit: int = 8) -> str:
    """Join names into a list that is short enough for a message."""
    shown = ", ".join(name[:120] for name in names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def grouped(keys: Iterable[str], limit: int = 16) -> str:
    """List keys for a message, as one entry where they differ only in their block number."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(re.sub(r"\d+(?=[./])", "N", key, count=1), []).append(key)
    entries = [k[0] if len(k) == 1 else f"{k[0]} (and {len(k) - 1} alike)" for k in groups.values()]
    return some(entries, limit)
