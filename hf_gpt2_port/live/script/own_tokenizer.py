"""Find a script's tokenizer while the script waits, and match it with a stock one."""

import bisect
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hf_gpt2_port.errors import NAME_ITS_CODE, MissingSettingError, PortError, UsageError
from hf_gpt2_port.live.script import building
from hf_gpt2_port.live.script.clock import limited
from hf_gpt2_port.live.script.execution import Execution
from hf_gpt2_port.live.script.no_model import with_failures
from hf_gpt2_port.live.script.script import Known
from hf_gpt2_port.live.script.tokenizer_names import Variables
from hf_gpt2_port.model.vocabulary import Vocabulary, is_rounded_up
from hf_gpt2_port.tokenization.libraries import is_librarys
from hf_gpt2_port.tokenization.matching.calls import UsersTokenizer
from hf_gpt2_port.tokenization.matching.search import Matcher
from hf_gpt2_port.tokenization.objects import read_object
from hf_gpt2_port.tokenization.saved_data import SavedData, saved_in_files
from hf_gpt2_port.tokenization.tables import FEW_ROWS, SPECIAL
from hf_gpt2_port.tokenization.wanted import ScriptsTokenizer, Wanted

MOST_TOKENIZERS = 8
AS_IN_TRAINING = (
    "the script builds the same tokenizer now as it did in training, from the same data"
)


class _TimeIsUp(BaseException):
    """Passes through the handlers of the user's code, and through ours for its errors."""


def scripts_tokenizer(
    run: Execution, known: Known, expression: str | None, wanted: Wanted, scratch: Path
) -> ScriptsTokenizer:
    """Match the tokenizer that an expression gives, or else the one that fits the model."""
    name, limit = run.script.file.name, run.script.time_limit

    def interrupt() -> NoReturn:
        raise _TimeIsUp

    run.stand_ins.is_strict = True
    try:
        with limited(limit, interrupt):
            if expression:
                return _by_expression(run, known, expression, wanted, scratch)
            return _by_search(run, wanted, scratch)
    except MissingSettingError as question:
        return ScriptsTokenizer(question=str(question))
    except _TimeIsUp:
        return ScriptsTokenizer(
            question=f"The tokenizer of {name} was still encoding our test texts after {limit} "
            "seconds. If it is only slow, raise --time-limit. To convert the weights alone, pass "
            "--no-tokenizer."
        )
    finally:
        run.stand_ins.is_strict = False


def has_size_for(size: int, rows: int) -> bool:
    """Tell whether a tokenizer is about as large as a model with so many rows needs."""
    return 0 < size <= rows and (
        rows - size <= min(FEW_ROWS, rows // 16) or is_rounded_up(size, rows)
    )


def _by_expression(
    run: Execution, known: Known, expression: str, wanted: Wanted, scratch: Path
) -> ScriptsTokenizer:
    try:
        kept = run.code.kept_variables()
        given = building.value_of(
            expression, "--tokenizer", run.script, known, run.code, others=kept
        )
    except UsageError as error:
        raise with_failures(error, run.journal) from error
    # The name is published with the model, and an expression may hold a path.
    label = expression if expression.replace(".", "").isidentifier() else "the expression"
    if is_librarys(given):  # its own encode cannot leave this process, but what that gives can
        given = given.encode, given.decode
    vocabulary = read_object(given, f"{label} in {run.script.file.name}", wanted, scratch)
    if run.journal.failures and wanted.rows - vocabulary.size > FEW_ROWS:
        finding = f"{vocabulary.origin} has {vocabulary.size:,} tokens for {wanted.rows:,} rows."
        raise with_failures(UsageError(finding), run.journal)
    return _unless_in_hash_order(vocabulary)


def _by_search(run: Execution, wanted: Wanted, scratch: Path) -> ScriptsTokenizer:
    variables, file = Variables(run.code), run.script.file.name
    rows, notices, found = wanted.rows, [], None
    for name, encode, decode in list(variables.pairs())[:MOST_TOKENIZERS]:
        user = UsersTokenizer(f"{name} in {file}", encode, decode, rows)
        matcher = Matcher(user, wanted.texts, scratch)
        with matcher.running():
            if found and _gives_the_same_ids(user, found):
                continue
            if not has_size_for(matcher.size, rows):
                notices += [_passed_over(user.name, matcher.size, rows)] * bool(matcher.size)
            elif found:
                raise MissingSettingError(
                    f"Two tokenizers fit the model, and they give different ids: {found.origin}, "
                    f"and {user.name}.",
                    f"To choose, {NAME_ITS_CODE}",
                )
            else:
                found = matcher.match()
    if found:
        return _unless_in_hash_order(found.assuming(AS_IN_TRAINING))
    saved = SavedData(variables.tables(file))
    if not saved.fitting(rows):
        saved = saved_in_files(map(Path, sorted(run.journal.read_paths)), rows, scratch)
    return _by_tables(saved, wanted, notices)


def _by_tables(saved: SavedData, wanted: Wanted, notices: list[str]) -> ScriptsTokenizer:
    """Take a table that the script holds or has read, where none of its functions encodes."""
    if not (tables := saved.fitting(wanted.rows)):
        return ScriptsTokenizer(notices=notices)
    try:
        vocabulary = saved.vocabulary(tables, wanted.split_pattern)
    except PortError as error:
        return ScriptsTokenizer(question=str(error), yields_to_files=True)
    return _unless_in_hash_order(vocabulary.assuming(AS_IN_TRAINING))


def _gives_the_same_ids(user: UsersTokenizer, other: Vocabulary) -> bool:
    """Tell whether a tokenizer agrees with another, apart from the ids around a text."""
    pairs = ((user.ids(each.text), each.ids) for each in other.examples[:20])
    spelled = (sorted((str(a)[1:-1], str(b)[1:-1]), key=len) for a, b in pairs if a is not None)
    return all(f" {shorter}," in f" {longer}," for shorter, longer in spelled)


def _passed_over(name: str, size: int, rows: int) -> str:
    return (
        f"the tokenizer {name} was not used, since it has {size:,} tokens and the model has "
        f"{rows:,} rows; if it is the model's, name it in --tokenizer FILE:EXPRESSION"
    )


def _unless_in_hash_order(vocabulary: Vocabulary) -> ScriptsTokenizer:
    """Ask for a saved table if the ids follow the order of a set, which no other run repeats."""
    tokens = sorted(vocabulary.ids, key=vocabulary.ids.__getitem__)
    is_seeded = os.environ.get("PYTHONHASHSEED", "random") != "random"
    if is_seeded or not _is_in_hash_order([t for t in tokens if not SPECIAL.fullmatch(t)]):
        return ScriptsTokenizer(vocabulary)
    question = (
        f"The tokenizer ({vocabulary.origin}) numbers its tokens in the order of a Python set, "
        "which is another in every run. So its ids are not those that the model was trained with. "
        "Pass --tokenizer with a file in which training saved the table. If training set "
        "PYTHONHASHSEED, set it to the same now. To convert the weights alone, pass --no-tokenizer."
    )
    return ScriptsTokenizer(question=question, yields_to_files=True)


def _is_in_hash_order(tokens: Sequence[str]) -> bool:
    """Tell whether the low bits of the hashes mostly rise, as they do in a set."""
    count = len(tokens)
    needed = min(count, max(0.6 * count, 2 * math.sqrt(count) + 2))
    sizes = (2**bits for bits in range(count.bit_length(), count.bit_length() + 4))
    runs = (_longest_rising([hash(token) % size for token in tokens]) for size in sizes)
    return list(tokens) != sorted(tokens) and any(run >= needed for run in runs)


def _longest_rising(numbers: Sequence[int]) -> int:
    """Count the most numbers that can be picked, in their order, so that they never fall."""
    ends: list[int] = []
    for number in numbers:
        place = bisect.bisect_right(ends, number)
        ends[place : place + 1] = [number]
    return len(ends)
