"""nanoGPT's meta.pkl: one id for each character."""

from pathlib import Path

from hf_gpt2_port.containers.pickles import fields, read_pickle
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import unsupported
from hf_gpt2_port.model.vocabulary import CHARACTERS, Vocabulary, bpe_spec, require_token_ids


def read_characters(path: Path, files: SourceFiles) -> Vocabulary:
    """Read a table of characters from a pickle, without running it."""
    table = fields(fields(read_pickle(path, files.map(path))).get("stoi"))
    if not table or not all(isinstance(token, str) and len(token) == 1 for token in table):
        raise unsupported(
            path,
            "not a table of single characters under 'stoi', but another kind of vocabulary",
            "Pass its tokenizer.json with --tokenizer, or pass --no-tokenizer.",
        )
    require_token_ids(path, table)
    # With an unknown token that is not in the table, a foreign character raises, as it does in
    # nanoGPT. Without one, it would be dropped in silence.
    spec = bpe_spec(
        table, [], model={"unk_token": "<character not in the table>"}, decoder={"type": "Fuse"}
    )
    return Vocabulary(CHARACTERS, path.name, spec)
