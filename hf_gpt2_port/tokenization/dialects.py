"""Respell a regular expression for the tokenizers library, whose engine is Oniguruma.

The same text often compiles there and silently means something else.
"""

import re
from typing import Literal

from tokenizers import Regex

# Python's own module, the regex package, and the Rust engine of tiktoken.
Dialect = Literal["re", "regex", "rust"]
# What \w and \s stand for, as the inside of a character class.
CLASSES = {
    "re": {"w": r"\p{L}\p{N}_", "s": r"\s\x1c-\x1f"},
    "regex": {"w": r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200c}\x{200d}"},
    "ascii": {"w": "a-zA-Z0-9_", "s": r"\t-\r ", "d": "0-9"},
}
CLASSES["rust"] = CLASSES["regex"]
ESCAPE = r"\\(?:[pP]\{[^}]*\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
PART = re.compile(
    rf"{ESCAPE}|\[\^?\]?(?:\\.|[^\]])*\]|\(\?[aimsux]+\)|\(\?P<\w+>|\{{[\d,]+\}}\+|.", re.DOTALL
)
INLINE_FLAGS = {"a": re.A, "i": re.I, "m": re.M, "s": re.S, "x": re.X, "u": re.NOFLAG}


def in_dialect(pattern: str, dialect: Dialect = "rust", flags: int = 0) -> str:
    """Return the pattern that matches the same in Oniguruma. `flags` are those of Python's re."""
    if inline := re.match(r"\(\?([aimsux]+)\)", pattern):
        flags |= sum(INLINE_FLAGS[letter] for letter in set(inline[1]))
        pattern = pattern[inline.end() :]
    if flags & re.VERBOSE:
        pattern = re.sub(r"(\\.|\[(?:\\.|[^\]])*\])|#.*|\s+", lambda kept: kept[1] or "", pattern)
    # The regex package has a number of its own for ASCII.
    is_ascii = flags & (re.ASCII if dialect == "re" else re.ASCII | 0x80)
    classes = CLASSES["ascii" if is_ascii else dialect]
    word = f"[{classes['w']}]"
    others = {
        r"\b": f"(?:(?<={word})(?!{word})|(?<!{word})(?={word}))",
        r"\B": f"(?:(?<={word})(?={word})|(?<!{word})(?!{word}))",
        r"\Z": r"\z",
        ".": r"[\s\S]" if flags & re.DOTALL else ".",
    }
    if not flags & re.MULTILINE:
        others |= {"^": r"\A", "$": r"\z" if dialect == "rust" else r"(?=\n?\z)"}
    parts = (others.get(part) or _respelled(part, classes) for part in PART.findall(pattern))
    return f"(?i:{''.join(parts)})" if flags & re.IGNORECASE else "".join(parts)


def compiles(pattern: str) -> bool:
    """Tell whether the tokenizers library accepts a pattern."""
    try:
        Regex(pattern)
    except Exception:  # the library raises no narrower kind
        return False
    return True


def _respelled(part: str, classes: dict[str, str]) -> str:
    if part.startswith("\\"):
        return _escape(part, classes, is_in_class=False)
    if part.startswith("(?P<"):
        return "("
    if len(part) > 1 and part.startswith("{"):  # there, {1,3}+ would repeat the count
        return part[:-1]
    if len(part) == 1 or not part.startswith("["):
        return part
    # There, "[" starts an inner class and "&&" an intersection, and "\w-." is no valid range.
    inside = re.sub(
        rf"({ESCAPE})((?<=\\[wWsSdD])-)?|[\[&]",
        lambda found: (
            _escape(found[1], classes, is_in_class=True) + ("\\-" if found[2] else "")
            if found[1]
            else f"\\{found[0]}"
        ),
        part[1:-1],
    )
    return f"[{inside}]"


def _escape(escape: str, classes: dict[str, str], *, is_in_class: bool) -> str:
    letter = escape[1:2]
    if letter in "xuU" and len(escape) > 2:  # there, \xe9 is a byte and not a character
        return f"\\x{{{escape[2:].lstrip('0') or 0}}}"
    if (members := classes.get(letter.lower())) is None:
        return escape
    if letter.isupper():
        return f"[^{members}]"
    return members if is_in_class else f"[{members}]"
