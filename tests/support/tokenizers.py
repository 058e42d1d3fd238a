"""Small vocabularies that the tests make for themselves."""

import base64
import string

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from hf_gpt2_port.tokenization.dialects import in_dialect
from hf_gpt2_port.tokenization.letters import LETTERS

CORPUS = [
    "The King is here, and the first of his men don't know it.\n",
    "  In 1999 the  road was long; they've walked it twice.\n\n",
    "def camelCase(x):\n    return x == 1999 === other_name\n",
    "Die Straße führt über die Brücke, 日本 is far.",
] * 8


def write_vocab_txt(path):
    """With the traps of real ones: U+2028 as a token, and a line that is there twice."""
    letters = [*string.ascii_lowercase, *string.digits]
    tokens = [
        *("[PAD]", "\u2028", "[CLS]", "the", "[UNK]", "[SEP]", "[MASK]", "King", "1999", "cafe"),
        *("café", "²", *letters, *(f"##{c}" for c in letters), *".'=", *"日本年"),
        *map(chr, range(0x4E00, 0x4E00 + 200)),
        "the",
    ]
    path.write_text("".join(f"{token}\n" for token in tokens), encoding="utf-8")
    return {token: number for number, token in enumerate(tokens)}


def write_ranks(path, pattern):
    """Train a BPE on what `pattern` splits off, and save it as tiktoken does."""
    tokenizer = Tokenizer(models.BPE())
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(in_dialect(pattern)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, bytewise])
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=LETTERS, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    ranks = {bytes(map(LETTERS.index, token)): n for token, n in tokenizer.get_vocab().items()}
    lines = (f"{base64.b64encode(t).decode()} {ranks[t]}\n" for t in sorted(ranks, key=ranks.get))
    path.write_text("".join(lines))
    return ranks
