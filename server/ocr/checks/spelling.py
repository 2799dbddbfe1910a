"""Where the model and the layer have the same word in the same place, the layer spells it."""

import re
import unicodedata
from collections.abc import Iterator

from galley.server.documents.findings import Finding
from galley.server.documents.layer import Contents
from galley.server.documents.layer.contents import FORMATTED
from galley.server.ocr.checks.edits import WALLS, Edits
from galley.server.ocr.checks.matching import Match
from galley.server.ocr.checks.places import inside
from galley.server.ocr.checks.transcript import CELL, ESCAPE, MARKUP, key
from galley.server.ocr.checks.trust import Trust

_EXACT = re.compile(r"\d|[^\W_][_@]+[^\W_]|://|^www\.")
_PARTS = re.compile(r"([\W_]*)(.*?)([\W_]*)", re.DOTALL)
# What changes the meaning of a number that it stands beside.
_LEAD = re.compile(r"[-+<>≤≥±(]?[$€£¥]?-?(?:(?<![.…])\.)?\Z")
_TRAIL = re.compile(r"%?\)?")
# Some programs map a ligature to a digit: `informa5on`.
_LIGATURE = re.compile(r"[A-Za-z]*(?:[a-z]\d|\d[a-z]{2})[a-z]*")
_LIST_NUMBER = re.compile(r"(?m)^ *\Z")
_ALIKE = str.maketrans("‐‑‒–—―−‘’′“”⁄∗", "-------'''\"\"/*", ESCAPE + MARKUP)


def correct(match: Match, trust: Trust, contents: Contents, edits: Edits) -> Iterator[Finding]:
    last = None
    for at in sorted(match.found):
        word, place = match.words[at], match.found[at]
        if word.font == FORMATTED:
            continue
        is_exact = _EXACT.search(word.text)
        if (is_exact or at in match.misread) and match.text.in_math.isdisjoint(place):
            if is_exact:
                yield from _exact(match, trust, contents, edits, at)
            else:
                yield from _ordinary(match, trust, edits, at)
            if last is not None and _run_together(match, last, at) and trust.may_overrule(at):
                offset = match.text.start_of(place.start)
                edits.mark_up(match.block_of(at), offset, offset, " ")
                yield Finding("mended", "number", "Two numbers had run together.", word.box)
        last = at


def _located(match: Match, word: int) -> tuple[int, int, int]:
    """The block, and the offsets in it. A word that goes on in the next block is cut."""
    place, block = match.found[word], match.block_of(word)
    stop = min(place.stop, match.text.bounds[block + 1])
    return block, match.text.start_of(place.start), match.text.end_of(stop)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_ALIKE)


def _parts(text: str) -> tuple[str, ...]:
    """Punctuation before, the word itself, and punctuation after."""
    found = _PARTS.fullmatch(text)
    assert found
    return found.groups()


def _exact(
    match: Match, trust: Trust, contents: Contents, edits: Edits, at: int
) -> Iterator[Finding]:
    word, text = match.words[at], match.text
    block, start, end = _located(match, at)
    mask = text.masks[block]
    lead, printed, trail = _parts(word.text)
    written = mask[start:end]
    if match.found[at].stop > text.bounds[block + 1] or (
        _LIGATURE.fullmatch(printed) and len(written) >= len(printed) > 3 and written.isalpha()
    ):
        return
    differs = at in match.misread or not _reads_as(_plain(written), _plain(printed))
    is_item = _LIST_NUMBER.search(mask[:start][-12:]) and mask[end : end + 2] in (". ", ") ")
    if not is_item and printed[0].isdigit():
        before = _plain(re.sub(r"(?s).*[^\W_]", "", mask[max(start - 12, 0) : start]))
        sign = _LEAD.search(_plain(lead))[0]  # type: ignore[index]
        around = _plain("".join(other.text for other in match.words[max(at - 2, 0) : at]) + lead)
        attached = _LEAD.search(mask[max(start - 4, 0) : start])[0]  # type: ignore[index]
        stands_alone = not mask[: start - len(attached)][-1:].isalnum()
        invented = stands_alone and any(s in "-$€£¥" and s not in around[-4:] for s in attached)
        if invented and any(inside(box, word.box, word.size * 1.5) for box in contents.signs):
            invented = False
        elif invented and "-" in attached and not _follows_closely(match, at):
            # A minus can be drawn as a line, which the layer does not show.
            yield Finding("doubt", "number", f"The file has no minus before {written}.", word.box)
            return
        if invented or any(character not in before for character in sign):
            start -= len(attached if stands_alone else attached.lstrip("-."))
            printed, differs = lead[len(lead) - len(sign) :] + printed, True
    if not is_item and printed[-1].isdigit():
        unit = _TRAIL.match(trail)[0]  # type: ignore[index]
        after = re.split(r"[^\W_]", mask[end : end + 24])[0]
        if any(character not in _plain(after) for character in unit):
            end += len(_TRAIL.match(after)[0])  # type: ignore[index]
            printed, differs = printed + unit, True
    if not differs:
        return
    read = mask[start:end].translate(dict.fromkeys(map(ord, WALLS + ESCAPE)))
    if trust.may_overrule(at) and edits.write(block, start, end, printed):
        yield Finding("mended", "number", f"The model wrote {read} for {printed}.", word.box)
    else:
        yield Finding("doubt", "number", f"The file's own text differs from {read}.", word.box)


def _follows_closely(match: Match, at: int) -> bool:
    """Whether there is no room for a sign between the word and the one before it."""
    before, word = match.words[at - 1], match.words[at]
    return at > 0 and before.line == word.line and word.box.left - before.box.right < word.size / 2


def _reads_as(written: str, printed: str) -> bool:
    """Spaces count only inside a number or an address. Accents and case do not."""
    if written == printed:
        return True
    if not re.search(r"[@_]|://", printed):
        written = re.sub(r"(?<=[^\W\d])[-\s]+(?=[^\W\d])", "", written)
        printed = re.sub(r"(?<=[^\W\d])-+(?=[^\W\d])", "", printed)
        spaced = re.search(rf"\d[\s{CELL}]+[.,]?\s*\d|\d[.,]\s+\d", written)
        written = written if spaced else re.sub(rf"[\s{CELL}]", "", written)
    return re.findall(r"[\W_]", written) == re.findall(r"[\W_]", printed) and [
        *map(key, re.split(r"[\W_]", written))
    ] == [*map(key, re.split(r"[\W_]", printed))]


def _ordinary(match: Match, trust: Trust, edits: Edits, at: int) -> Iterator[Finding]:
    block, start, end = _located(match, at)
    printed, written = _parts(match.words[at].text)[1], match.text.masks[block][start:end]
    letters = iter(written.casefold())
    lacks_letters = all(letter in letters for letter in printed.casefold())
    is_known = trust.is_confirmed(at) and trust.may_overrule(at) and trust.knows_letters(at)
    if is_known and not lacks_letters and edits.write(block, start, end, printed):
        message = f"The model wrote {written.replace(ESCAPE, '')} for {printed}."
        yield Finding("mended", "spelling", message, match.words[at].box)


def _run_together(match: Match, one: int, other: int) -> bool:
    """Two numbers from different cells or lines, with nothing between them."""
    position, words = match.found[other].start, match.words
    return (
        match.found[one].stop == position
        and position not in match.text.edges
        and words[one].line != words[other].line
        and words[one].text[-1].isdigit()
        and words[other].text[0].isdigit()
        and not match.text.between(position)
    )
