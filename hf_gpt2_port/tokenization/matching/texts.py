"""The texts on which a stock tokenizer must agree with the user's. Each kind exposes some rule."""

import itertools
import string
from collections.abc import Iterable, Iterator, Sequence
from random import Random

from hf_gpt2_port.model.vocabulary import Example, encodable_part
from hf_gpt2_port.tokenization.matching.calls import UsersTokenizer
from hf_gpt2_port.tokenization.tables import spread

SENTENCES = [
    "To be, or not to be: that's the 1st question.",
    "  two spaces,  two more and one at the end ",
    "First line.\nSecond line.\r\n\n\tAn indented one.\n",
    "Grüße aus Köln, 日本語 and a snowman ☃",
    'THE End -- "she said" (in 1999); WE\'LL see... a-b, c_d, e/f, $3.50, camelCase?!',
]
# Regex engines, case mappings and Unicode's normal forms each treat some of these in their own way.
ODD = [
    *"éßİıΣſ\u212a²½Ⅷ٣_‿😀\u200d\ufeff\xa0\u2003\u2028\x85\x1c\x1f\x0b\x0c\x00\x7fĠ▁\ufffdⒶ\u2019“—ﬁＡ",
    *("e\u0301", "ΟΔΟΣ", "中文", "नमस्ते", "한국어", "Привет"),
]
SPACES = [" ", " ", " ", "\n", "\n", "\t", "\r\n", "\r"]
ENDINGS = ["s", "t", "re", "ve", "m", "ll", "d", "the"]
# More tokens than the lengths to which people cut a text.
LONG = 1100
MOST_SPECIALS, MOST_RIVALS, FEWEST_TEXTS, FEWEST_IF_SLOW = 24, 128, 150, 30
# The user's code may be slow. It gets this long, and the texts that matter most come first.
SECONDS, SECONDS_PER_TOKEN = 1.5, 0.0002


def examples(
    user: UsersTokenizer, tokens: Sequence[str], special: Sequence[str], own: Sequence[str]
) -> list[Example]:
    """Run the user's code on awkward texts, on their `own`, and on texts made of their `tokens`."""
    random, allowed = Random(0), SECONDS + SECONDS_PER_TOKEN * len(tokens)
    in_turns = itertools.zip_longest(*_rival_merges(tokens), _made_of(tokens, random))
    made = filter(None, itertools.chain.from_iterable(in_turns))
    first = [*_awkward(tokens, special, random), *own, *itertools.islice(made, FEWEST_IF_SLOW)]
    rest = itertools.takewhile(lambda _: user.seconds < allowed, made)
    return run_on(user, itertools.chain(first, rest))


def run_on(user: UsersTokenizer, texts: Iterable[str]) -> list[Example]:
    """Encode and decode each text, less what the user's code cannot encode."""
    found: dict[str, Example] = {}
    for whole in texts:
        text = encodable_part(whole, user.usable_ids)
        if text and text not in found and (ids := user.usable_ids(text)) is not None:
            found[text] = Example(text, ids, user.text(ids))
    return list(found.values())


def _awkward(tokens: Sequence[str], special: Sequence[str], random: Random) -> Iterator[str]:
    words = [word for word in map(str.strip, tokens) if word.isalnum()] or list(tokens)
    short = sorted(tokens, key=len)[: max(600, len(tokens) // 20)]
    digits = [word for word in words if word.isdigit()] + list(string.digits)
    pick = random.choice

    def word() -> str:
        return pick(words)[:8]

    def several(count: int, *choices: Sequence[str]) -> str:
        return "".join(pick(each)[:8] for _ in range(count) for each in choices)

    yield from SENTENCES
    for _ in range(6):
        yield several(4, words, [" "]).strip()
        yield several(3, words, "'\u2019'", ENDINGS + [e.upper() for e in ENDINGS], [" ", "e "])
        yield several(3, ["", " ", " ", "x", "."], digits, digits, [*digits, ""])
        yield " ".join(pick(short)[:3] * count for count in (2, 3, 5, 3))
    yield from (" ", "\n", "  ", "\n\n\n", " " * 7, f" {word()}", f"{word()}\n\n", f"{word()} \n ")
    for _ in range(12):
        yield several(4, ["", ".", word(), word()], SPACES, ["", *SPACES], ["", "", *SPACES])
    for start in range(0, len(string.punctuation), 4):
        marks = string.punctuation[start : start + 4]
        yield " ".join(f"{word()}{c}{word()} {c} {c}{c}{c}" for c in marks)
    yield from (f"{word()}{c}{word()} {c} {c}{c}{word().upper()}.{c}" for c in ODD)
    for name in special[:MOST_SPECIALS]:
        yield from (name, f"{word()}{name}{word()} {name} {word()}  {name}\n{name}{name}.")
    yield from (f"{word()} {name}{word()}" for name in special[MOST_SPECIALS:][:500])
    yield (min(words, key=len) + pick(" \n")) * LONG
    yield min(words, key=len) * 150


def _rival_merges(tokens: Sequence[str]) -> Iterator[list[str]]:
    """Yield each kind of text in which merges compete, or an unknown letter is in their way."""
    merged = [token for token in tokens if 1 < len(token) <= 8]
    halves = (t[: len(t) // 2] for t in merged if t == t[: len(t) // 2] * 2)
    runs = (f"{half * 3} {half * 4} {half * 5}" for half in halves)
    pairs = [token for token in merged if len(token) <= 3][:MOST_RIVALS]
    overlaps = (a + b[1:] for a in pairs for b in pairs if a[-1] == b[0])
    # A pattern keeps an unknown letter in a word only among others of its class.
    classes = (string.ascii_lowercase, string.digits, string.punctuation, string.whitespace)
    unknown = ["ж", "☃", *(min(set(each).difference(tokens), default="") for each in classes)]
    cut = (t[0] + c + t[1:] for t in spread(merged, MOST_RIVALS // 6) for c in unknown if c)
    for kind in (runs, overlaps, cut):
        parts = spread(list(kind), MOST_RIVALS)
        yield [" ".join(parts[start : start + 4]) for start in range(0, len(parts), 4)]


def _made_of(tokens: Sequence[str], random: Random) -> Iterator[str]:
    """Yield every token three times: between spaces, next to others, and among odd gaps."""
    length = 8 if len(tokens) < 10_000 else 16
    gaps = ["", "", " ", " ", "  ", "\n", ".", ", ", "'", "1"]
    order = list(tokens) * -(-FEWEST_TEXTS * length // len(tokens))
    rounds = [random.sample(order, len(order)) for _ in range(3)]
    for start in range(0, len(order), length):
        spaced, joined, mixed = (each[start : start + length] for each in rounds)
        yield " ".join(spaced)
        yield "".join(joined)
        yield "".join(token + random.choice(gaps) for token in mixed)
