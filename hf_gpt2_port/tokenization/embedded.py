"""A library's tokenizer that was saved inside the checkpoint, as Composer does it."""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.pickles import Blob, fields
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.wrapped_settings import nested
from hf_gpt2_port.errors import parsing
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.tokenization.hf_files import find_pretrained, is_tokenizer_json

FILE_NAME = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece)\.model|chat_template\.jinja"
)


def read_embedded(
    entries: dict[str, Any], name: str, scratch: Path, split_pattern: str | None
) -> Vocabulary | None:
    """Read the first tokenizer among the entries of the checkpoint that is called `name`."""
    for path, _, value in nested(entries):
        if contents := _files_in(fields(value)):
            folder = Path(tempfile.mkdtemp(dir=scratch))
            for file, content in contents.items():
                (folder / file).write_bytes(_as_bytes(file, content))
            found = find_pretrained(folder / "config.json", SourceFiles(scratch), split_pattern)
            return found and replace(found, origin=f"{path} in {name}")
    return None


def _files_in(values: dict[Any, Any]) -> dict[str, Any]:
    """Return the contents of a tokenizer's files by their names, if that is what `values` holds."""
    if is_tokenizer_json(values):
        return {"tokenizer.json": values}
    files = {}
    for key, entry in values.items() if len(values) < 16 else ():
        suffix = str(fields(entry).get("file_extension"))
        if FILE_NAME.fullmatch(name := str(key).removesuffix(suffix) + suffix):
            files[name] = fields(entry).get("content")
    return files


def _as_bytes(name: str, content: Any) -> bytes:
    match content:
        case bytes(data) | Blob(data):
            return bytes(data)
        case str(text) if not name.endswith(".json"):
            return text.encode(errors="replace")
        case list() if name.endswith(".txt"):
            return "\n".join(map(str, content)).encode(errors="replace")
    whole = bytearray()
    with parsing(name, "plain data"):
        # In pieces, since a pickle can repeat one part so often that the text would never end.
        for piece in json.JSONEncoder(skipkeys=True, default=str).iterencode(content):
            whole += piece.encode()
            limits.enforce(name, "bytes", len(whole), limits.SIDE_FILE_BYTES)
    return bytes(whole)
