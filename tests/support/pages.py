"""The examples in a page of the docs."""

from markdown_it import MarkdownIt


def examples(page, language):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]
