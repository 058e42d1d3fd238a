"""The YAML at the top of a card, edited as text.

Loading and dumping it would turn `language: no` into false and 1.10 into 1.1, and lose comments.
"""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import yaml

BLOCK = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(\n|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Card:
    """A card's metadata and its Markdown, as they were written."""

    metadata: str
    text: str

    @staticmethod
    def parse(content: str) -> "Card":
        """Split a card, or raise a YAMLError."""
        if not (block := BLOCK.match(content)):
            return Card("", content)
        metadata = textwrap.dedent(block[1] or "")
        root = yaml.compose(metadata, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise yaml.YAMLError("it must be lines of key: value")
        if root is not None and root.flow_style:  # entries are replaced by whole lines
            root.flow_style = False
            metadata = yaml.serialize(root, allow_unicode=True)
        return Card(metadata, content[block.end() :])

    def words(self, key: str) -> list[str]:
        """Return the value of a key, or the items of its list, as they are spelled."""
        values = [value for name, value in self._entries() if name.value == key]
        items = [i for v in values for i in (v.value if isinstance(v, yaml.SequenceNode) else [v])]
        return [i.value for i in items if isinstance(i, yaml.ScalarNode) and ":null" not in i.tag]

    def with_entries(self, entries: Mapping[str, object]) -> "Card":
        """Put these entries last, in place of any with their keys."""
        lines = self.metadata.splitlines(keepends=True)
        keys = {name.start_mark.line: name.value for name, _ in self._entries()}
        spans = pairwise([*keys, len(lines)])
        gone = {n for start, end in spans if keys[start] in entries for n in range(start, end)}
        kept = (line for n, line in enumerate(lines) if n not in gone or line.startswith("#"))
        added = yaml.safe_dump(dict(entries), sort_keys=False, allow_unicode=True) * bool(entries)
        return replace(self, metadata="".join(kept) + added)

    def __str__(self) -> str:
        return f"---\n{self.metadata}---\n{self.text}"

    def _entries(self) -> list[tuple[yaml.Node, yaml.Node]]:
        root = yaml.compose(self.metadata, yaml.SafeLoader)
        return list(root.value) if root else []
