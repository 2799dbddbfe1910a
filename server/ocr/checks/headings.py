"""The level of each heading: from the file's bookmarks, its number, or else its size."""

import re
from dataclasses import replace
from statistics import median

from galley.server.documents.findings import Finding
from galley.server.documents.layer import Contents
from galley.server.ocr.checks.matching import Match
from galley.server.ocr.checks.transcript import key
from galley.server.ocr.parsers.blocks import Block

_HASHES = re.compile(r"#{1,6}(?= )")
_NUMBER = re.compile(r"#+ (\d{1,2}(?:\.\d{1,2}){0,4})\\?\.? ")
# Sizes within this factor are the same.
_SAME = 1.05


def set_levels(match: Match, contents: Contents, blocks: list[Block]) -> list[Finding]:
    """`blocks` are the match's, perhaps edited. Level 1 is kept for the document's title."""
    sizes = {
        at: median(match.words[word].size for word in match.members[at])
        for at, block in enumerate(blocks)
        if block.kind == "title" and _HASHES.match(block.content) and match.members[at]
    }
    marked = {key(title): depth + 2 for title, depth in contents.bookmarks}
    known: dict[int, int] = {}
    for at in sizes:
        if number := _NUMBER.match(blocks[at].content):
            known[at] = number[1].count(".") + 2
        if level := marked.get(match.text.letters[slice(*match.text.bounds[at : at + 2])]):
            known[at] = level
    findings = []
    levels: dict[int, int] = {}
    order = sorted(sizes, key=lambda at: (-sizes[at], at not in known))
    for at in order:
        written = blocks[at].content.index(" ")
        larger = [levels[other] for other in levels if sizes[other] > _SAME * sizes[at]]
        alike = [levels[other] for other in levels if sizes[other] <= _SAME * sizes[at]]
        smaller = [other for other in sizes if _SAME * sizes[other] < sizes[at]]
        if at in known or alike or larger:
            levels[at] = known.get(at) or (alike[0] if alike else max(larger) + 1)
        else:
            is_title = len(smaller) == len(sizes) - 1 > 0 and at == min(sizes)
            levels[at] = 1 if is_title else min(written, 2) if smaller else written
        if (level := min(levels[at], 6)) != written:
            blocks[at] = replace(blocks[at], content="#" * level + blocks[at].content[written:])
            message = f"The file shows this heading to be of level {level}."
            findings.append(Finding("mended", "heading", message, match.extents[at]))
    return findings
