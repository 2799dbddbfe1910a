"""Parts of a page that the model did not read: which to show it again, and what to put there."""

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box, Size
from galley.server.documents.layer import Contents
from galley.server.ocr.checks import layout
from galley.server.ocr.checks.matching import Match, has_digit
from galley.server.ocr.checks.omissions import Region
from galley.server.ocr.checks.places import areas, around, inside
from galley.server.ocr.checks.trust import Trust
from galley.server.ocr.parsers.blocks import Block

# A few words have no layout to get wrong, and are not worth a generation.
MIN_WORDS = 12
_MIN_ARTWORK = 100
# A table that lacks more of its words than this is built anew.
_BROKEN_TABLE = 0.3


def unknown(match: Match, contents: Contents, size: Size, artwork: bool) -> list[Region]:
    """Garbled text, and with `artwork` large pictures, that no block covers."""
    boxes = [block.box for block in match.text.blocks if block.box]
    if len(boxes) < len(match.text.blocks):
        return []
    squares = [Box(x - 8, y - 8, x + 8, y + 8) for x, y in contents.artwork * artwork]
    squares = [box for box in squares if box.right <= size[0] and box.bottom <= size[1]]
    words = [word.box for word in match.words]
    regions = []
    for every, least in ((contents.garbled, MIN_WORDS // 2), (squares, _MIN_ARTWORK)):
        bare = [box for box in every if not any(inside(box, other, 16) for other in boxes)]
        for group in areas(bare, words, size) if len(bare) >= least else ():
            box = around([bare[at] for at in group])
            is_solid = box.height >= 48 and 5 * 256 * len(group) > box.width * box.height
            if len(group) >= least and (every is not squares or is_solid):
                regions.append(Region(box, [], "image" if every is squares else "text"))
    return regions


def is_worth_reading(match: Match, trust: Trust, region: Region) -> bool:
    if not region.words:
        return True
    if region.kind == "image" or not all(match.words[word].drawn for word in region.words):
        return False
    if not all(map(trust.may_add, region.words)):
        return _matters(match, region.words)
    if region.kind == "table":
        return _matters(match, region.words)
    return region.kind not in ("header", "footer") and len(region.words) >= MIN_WORDS


def accepted(
    match: Match, contents: Contents, region: Region, read: list[Block]
) -> list[Block] | None:
    """The blocks to keep of a crop's reading, or None if it is no better than the layer."""
    if not region.words:
        is_read = any(block.content for block in read)
        return read if is_read or region.kind == "image" else None
    own = match.members[region.block] if region.block is not None else []
    words = [match.words[word] for word in sorted([*own, *region.words])]
    again = Match(words, read)
    missing = sum(len(run) for _, run, _ in again.gaps())
    kept = [at for at in range(len(read)) if again.members[at]]
    extra = sum(len(again.extra(at)) for at in kept)
    allowed = 0 if region.kind == "table" else 0.1 * len(words)
    had_table = (
        any(block.html for block in layout.blocks(words, contents.rules)[0])
        or region.kind == "table"
    )
    is_flat = had_table and not any(read[at].html for at in kept)
    if missing > allowed or extra > allowed or is_flat or 10 * len(again.misread) > len(words):
        return None
    return [read[at] for at in kept]


def filled(
    match: Match, trust: Trust, contents: Contents, region: Region
) -> tuple[list[Block], list[int], list[Finding]]:
    """The region's blocks from the layer, and which of the model's blocks they replace."""
    replaced = _replaced(match, region)
    own = [word for at in replaced for word in match.members[at]]
    overrules = bool(replaced) and len(match.extra(replaced[0])) > len(own)
    is_believed = trust.is_confirmed if overrules else trust.may_add
    unsure = [word for word in region.words if match.keys[word] and not is_believed(word)]
    findings = []
    if not region.words or _matters(match, unsure):
        message = "Text here was not read, and the file's own text for it cannot be relied on."
        if overrules:
            message = "The model and the file's own text disagree here."
        findings.append(Finding("doubt", "missing_text", message, region.box))
    words = {*region.words, *own} - {*unsure}
    if (overrules and findings) or not any(match.keys[word] for word in words):
        return [], [], findings
    if len(words) > 1 and (replaced or region.block is None):
        # With the cells that hold only a sign or a letter.
        read = {match.words[at].line for at in match.found.keys() - words}
        words.update(
            at
            for at, word in enumerate(match.words)
            if len(match.keys[at]) < 2 and word.line not in read and inside(word.box, region.box)
            if not match.keys[at] or trust.may_add(at)
        )
    is_table = region.kind == "table"
    kind = region.kind if region.kind in ("header", "footer") or (is_table and replaced) else "text"
    blocks, is_ragged = layout.blocks(
        [match.words[at] for at in sorted(words)], contents.rules, kind
    )
    message = "Text that the model left out was put in from the file's own text."
    findings.append(Finding("mended", "missing_text", message, region.box))
    if is_table and not replaced and _matters(match, [*words]):
        message = "Cells that the model left out of this table follow it."
        findings.append(Finding("doubt", "table", message, region.box))
    elif is_ragged and region.kind != "image":
        message = "This table was built from the places of its words, so cells may be split."
        findings.append(Finding("doubt", "table", message, region.box))
    elif not trust.has_agreed and sum(match.words[at].drawn for at in words) >= MIN_WORDS:
        message = "The model confirmed too little of the file's own text, which was used here."
        findings.append(Finding("doubt", "unconfirmed_text", message, region.box))
    return blocks, replaced, findings


def _replaced(match: Match, region: Region) -> list[int]:
    if region.block is None or region.kind == "image":
        return []
    if region.kind != "table":
        return [region.block]
    if len(region.words) < _BROKEN_TABLE * (len(match.members[region.block]) + len(region.words)):
        return []
    # A model that gives up on a table may write some of its cells as paragraphs.
    return [region.block] + [
        at
        for at, (block, extent) in enumerate(zip(match.text.blocks, match.extents, strict=True))
        if block.kind == "text" and extent and inside(extent, region.box)
    ]


def _matters(match: Match, words: list[int]) -> bool:
    long = [word for word in words if len(match.keys[word]) > 1]
    return len(long) >= 3 or any(has_digit(match.keys[word]) for word in words)
