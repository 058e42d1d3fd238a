"""The letters in which a byte-level tokenizer spells bytes, such as Ġ for a space."""

from tokenizers.pre_tokenizers import ByteLevel

ALPHABET = frozenset(ByteLevel.alphabet())
# A byte that is printable spells itself, and the others take the letters from 256 on, in order.
_OTHERS = iter(sorted(letter for letter in ALPHABET if ord(letter) > 255))
LETTERS = [chr(n) if chr(n) in ALPHABET else next(_OTHERS) for n in range(256)]
_BYTES = {ord(letter): byte for byte, letter in enumerate(LETTERS)}


def spelled(token: bytes) -> str:
    """Spell bytes in these letters."""
    return token.decode("latin-1").translate(LETTERS)


def as_text(letters: str) -> str:
    """Return the text that letters spell, with U+FFFD for each part of a character."""
    return _as_bytes(letters).decode(errors="replace")


def completed(letters: str) -> str:
    """Return a text that holds these bytes, though they start or end inside a character."""
    starts = (b"", b"\xc3", b"\xe4\xb8", b"\xe4", b"\xf0\x9f", b"\xf0")
    ends = (b"", b"\xa0", b"\xa0\xa0", b"\x9f\xa0", b"\x9f\xa0\xa0")
    texts = ((a + _as_bytes(letters) + b).decode(errors="replace") for a in starts for b in ends)
    return next((text for text in texts if "\ufffd" not in text), "")


def _as_bytes(letters: str) -> bytes:
    return letters.translate(_BYTES).encode("latin-1", "replace")
