"""One page's check, from the model's blocks to the mended ones. This runs in worker processes."""

from dataclasses import dataclass, field, replace

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box, Size
from galley.server.documents.layer import Contents, Layer
from galley.server.ocr.checks import cells, headings, marks, regions, spelling, surplus
from galley.server.ocr.checks.edits import Edits
from galley.server.ocr.checks.matching import Match
from galley.server.ocr.checks.omissions import Omissions, Region
from galley.server.ocr.checks.places import inside, padded, put, same_row
from galley.server.ocr.checks.trust import Trust
from galley.server.ocr.parsers.blocks import Block

MAX_CROPS = 3
# A larger crop is much the same picture as the page, and would fail in the same way.
_MAX_CROP_SHARE = 0.6
_CROP_MARGIN = 6
_MAX_LOOSE_ARTWORK = 40

# What the model read in each crop, or None if it did not finish.
Crops = dict[Box, list[Block] | None]


@dataclass
class Report:
    blocks: list[Block]
    findings: list[Finding] = field(default_factory=list)
    wanted: list[Box] = field(default_factory=list)  # Read these, and check again.
    is_whole: bool = False  # The layer accounts for all that the page shows.


def check(
    layer: Layer, blocks: list[Block], size: Size, crops: Crops | None = None, artwork: bool = True
) -> Report:
    """`artwork` is whether to look for pictures that the model passed over."""
    contents = layer.contents()
    report = Report(blocks)
    if box := Box.around(contents.undrawn):
        message = "Text here is in a font that is neither embedded nor installed."
        report.findings.append(Finding("doubt", "undrawn_text", message, box))
    match = None
    if contents.words or contents.garbled:
        state = _Comparison(contents, blocks, size)
        wanted = state.wanted(artwork)
        if wanted and crops is None:
            return Report(blocks, wanted=list(wanted))
        state = _with_crops(state, wanted, crops or {}, report.findings)
        report.blocks = state.mended(report.findings)
        report.is_whole = state.is_whole()
        match = state.match if report.blocks == state.blocks else None
    has_headings = contents.words and any(block.kind == "title" for block in report.blocks)
    if has_headings or contents.ticks or contents.links or contents.struck or contents.notes:
        _add_marks(match or Match(contents.words, report.blocks), contents, report)
    return report


class _Comparison:
    def __init__(self, contents: Contents, blocks: list[Block], size: Size) -> None:
        self.contents, self.blocks, self.size = contents, blocks, size
        self.match = match = Match(contents.words, blocks)
        self.trust = Trust(match, contents)
        self.edits = Edits(match.text)
        self.surplus = surplus.find(match, contents)
        omissions = Omissions(match, self.trust, self.edits, self.surplus.disputed, size)
        self.findings = [*self.surplus.findings, *omissions.findings]
        self.regions = omissions.regions()

    def wanted(self, artwork: bool) -> dict[Box, Region]:
        """The largest regions, by the box to crop."""
        every = [*self.regions, *regions.unknown(self.match, self.contents, self.size, artwork)]
        worth = [each for each in every if regions.is_worth_reading(self.match, self.trust, each)]
        limit = _MAX_CROP_SHARE * self.size[0] * self.size[1]
        worth = [each for each in worth if 0 < each.box.width * each.box.height <= limit]
        worth.sort(key=lambda region: -region.box.width * region.box.height)
        return {padded(each.box, _CROP_MARGIN, self.size): each for each in worth[:MAX_CROPS]}

    def spliced(self, blocks: list[Block], gone: set[int], added: list[Block]) -> list[Block]:
        kept = [at for at in range(len(blocks)) if at not in gone]
        boxes = [blocks[at].box or self.match.extents[at] for at in kept]
        blocks = [blocks[at] for at in kept]
        for block in added:
            put(blocks, boxes, block)
        return blocks

    def mended(self, findings: list[Finding]) -> list[Block]:
        match, gone, added = self.match, set(self.surplus.repeated), []
        own = [*self.findings, *spelling.correct(match, self.trust, self.contents, self.edits)]
        own += cells.misplaced(match)
        for region in [*self.regions, *regions.unknown(match, self.contents, self.size, False)]:
            blocks, replaced, said = regions.filled(match, self.trust, self.contents, region)
            added += blocks
            if replaced:
                gone.update(replaced)
                own = [each for each in own if not (each.box and inside(each.box, region.box))]
            own += said
        own += self._holes(own)
        if len(garbled := self._outside_figures(self.contents.garbled)) >= max(
            regions.MIN_WORDS, 1.3 * self.surplus.words
        ):
            message = "The page has more words than were read, and its own text is garbled."
            own.append(Finding("doubt", "missing_text", message, Box.around(garbled)))
        agreed = len(match.found) - len(match.misread)
        total = sum(map(bool, match.keys))
        message = f"The model read {agreed:,} of the {total:,} words in the file's own text."
        findings += [Finding("checked", "text_layer", message)] if total else []
        if box := Box.around(self.contents.garbled):
            message = "The file's own text is garbled here, so it was not used."
            findings.append(Finding("checked", "garbled_text", message, box))
        findings += own
        return self.spliced(self.edits.applied(), gone, added)

    def _holes(self, findings: list[Finding]) -> list[Finding]:
        """Garbled words, or the signs of numbers, in what was put in from the layer."""
        filled = [
            each.box
            for each in findings
            if (each.status, each.kind) == ("mended", "missing_text") and each.box
        ]
        if not filled:
            return []
        words = (word for at, word in enumerate(self.match.words) if at not in self.match.found)
        numbers = [word for word in words if word.text[0].isdigit()]
        holes = [box for box in self.contents.garbled if any(inside(box, b) for b in filled)]
        holes += [
            sign
            for sign in self.contents.signs
            if any(inside(sign, box, sign.height) for box in filled)
            and any(
                same_row(sign, n.box) and -2 < n.box.left - sign.right < n.size / 4 for n in numbers
            )
        ]
        message = "Some of the text here is garbled in the file, and was left out."
        return [Finding("doubt", "missing_text", message, Box.around(holes))] if holes else []

    def is_whole(self) -> bool:
        squares = self._outside_figures([Box(x, y, x, y) for x, y in self.contents.artwork])
        is_plain = len(squares) < _MAX_LOOSE_ARTWORK and not self.contents.garbled
        return is_plain and self.trust.has_agreed

    def _outside_figures(self, boxes: list[Box]) -> list[Box]:
        figures = [b.box for b in self.blocks if b.kind in ("image", "equation") and b.box]
        return [box for box in boxes if not any(inside(box, figure, 8) for figure in figures)]


def _with_crops(
    state: _Comparison, wanted: dict[Box, Region], crops: Crops, findings: list[Finding]
) -> _Comparison:
    gone, added = set(), []
    for box, region in wanted.items():
        read = crops.get(box)
        blocks = (
            regions.accepted(state.match, state.contents, region, read)
            if read is not None
            else None
        )
        if blocks is None and region.kind == "image":
            findings.append(Finding("doubt", "unread_ink", "A picture here was not read.", box))
        if not blocks:
            continue
        # A crop has no margins of its own.
        added += [replace(b, kind="text") if b.kind in ("header", "footer") else b for b in blocks]
        gone |= {region.block} if region.block is not None else set()
        message = "The model left this part out, and read it when shown it alone."
        findings.append(Finding("mended", "missing_text", message, box))
    if not added:
        return state
    return _Comparison(state.contents, state.spliced(state.blocks, gone, added), state.size)


def _add_marks(match: Match, contents: Contents, report: Report) -> None:
    edits = Edits(match.text)
    added: list[Block] = []
    report.findings += marks.ticks(match, contents, edits, added)
    report.findings += marks.strikes(match, contents, edits)
    report.findings += marks.links(match, contents, edits)
    report.findings += marks.notes(match, contents, added)
    blocks = edits.applied()
    report.findings += headings.set_levels(match, contents, blocks)
    boxes = [block.box or extent for block, extent in zip(blocks, match.extents, strict=True)]
    for block in added:
        put(blocks, boxes, block)
    report.blocks = blocks
