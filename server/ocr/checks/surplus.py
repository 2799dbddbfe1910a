"""What the model wrote that the layer does not have."""

from dataclasses import dataclass, field

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box
from galley.server.documents.layer import Contents
from galley.server.ocr.checks.matching import Match, has_digit
from galley.server.ocr.checks.places import around, inside
from galley.server.ocr.checks.transcript import key

_MIN_WORDS = 5
_MIN_REPEATED = 8
# How many words a square of artwork could hold, at most.
_WORDS_IN_ARTWORK = 1


@dataclass
class Surplus:
    disputed: list[int] = field(default_factory=list)  # The layer has other words in their place.
    repeated: list[int] = field(default_factory=list)  # Written again, though the page has it once.
    findings: list[Finding] = field(default_factory=list)
    words: int = 0


def find(match: Match, contents: Contents) -> Surplus:
    surplus, text = Surplus(), match.text
    # Writing that the layer cannot vouch for. The model may have read anything there.
    unknown = [*contents.garbled, *contents.signs, *(Box(x, y, x, y) for x, y in contents.artwork)]
    lost = [match.words[word].box for _, run, _ in match.gaps() for word in run]
    notes = b" ".join(key(note) for _, note in contents.notes)
    room = _WORDS_IN_ARTWORK * len(unknown)
    for at, block in enumerate(text.blocks):
        tokens = [token for token in match.extra(at) if not _is_ours(match, token)]
        letters = text.letters[text.bounds[at] : text.bounds[at + 1]]
        surplus.words += len(tokens)
        if not tokens or letters in notes:
            continue
        is_mostly = 2 * sum(map(len, tokens)) > len(letters)
        if is_mostly and block.box:
            if sum(inside(box, block.box) for box in lost) >= max(len(tokens) / 2, 2):
                surplus.disputed.append(at)
                continue
            if any(inside(box, block.box, 8) for box in unknown):
                continue
        elif is_mostly:
            if (room := room - len(tokens)) >= 0:
                continue
        else:
            tokens = [token for token in tokens if not _is_near(match, at, token, unknown)]
        box = block.box or match.extents[at]
        written = [text.letters[token.start : token.stop] for token in tokens]
        if (
            not match.members[at]
            and len(letters) >= _MIN_REPEATED
            and _is_read_elsewhere(match, letters)
        ):
            surplus.repeated.append(at)
            message = "Text that the model wrote a second time was removed."
            surplus.findings.append(Finding("mended", "extra_text", message, box))
        elif len(tokens) >= max(_MIN_WORDS, len(match.members[at]) / 10):
            message = f"The model wrote {len(tokens)} words that the file's own text lacks."
            surplus.findings.append(Finding("doubt", "extra_text", message, box))
        elif number := next(filter(has_digit, written), None):
            token = tokens[written.index(number)]
            shown = text.masks[at][text.start_of(token.start) : text.end_of(token.stop)]
            shown = "".join(filter(str.isprintable, shown))
            message = f"The model wrote {shown}, which the file's own text lacks there."
            surplus.findings.append(Finding("doubt", "number", message, box))
    return surplus


def _is_ours(match: Match, token: range) -> bool:
    """A formula, or the number that a list's item was given."""
    text = match.text
    at = text.block_at(token.start)
    start, end = text.start_of(token.start), text.end_of(token.stop)
    line = text.masks[at][:start].rpartition("\n")[2]
    is_item = not line.strip() and len(token) < 4 and text.masks[at][end : end + 2] in (". ", ") ")
    return token.start in text.in_math or (is_item and text.blocks[at].kind == "list")


def _is_near(match: Match, block: int, token: range, unknown: list[Box]) -> bool:
    """Whether there is unknown writing on the lines around the token."""
    members = match.members[block]
    if not unknown or not members:
        return bool(unknown)
    nearest = min(members, key=lambda word: abs(match.found[word].start - token.start))
    word = match.words[nearest]
    extent = around([box for box in (match.text.blocks[block].box, match.extents[block]) if box])
    lines = Box(extent.left, word.box.top, extent.right, word.box.bottom)
    return any(inside(box, lines, 1.2 * word.size) for box in unknown)


def _is_read_elsewhere(match: Match, letters: bytes) -> bool:
    return letters in b"".join(match.keys[word] for own in match.members for word in own)
