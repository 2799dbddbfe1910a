"""Samples of each format's markup, so that it is drafted the first time that a page needs it."""

import json

_BOX = "<loc_58><loc_46><loc_441><loc_54>"
_HTML = (
    '<table><tr><td rowspan="2"></td><td colspan="2">Total</td></tr><tr><td>1</td><td>2</td></tr>'
    "</table>"
)
_DOCTAGS = (
    f"<doctag><picture>{_BOX}</picture>\n<page_header>{_BOX}The</page_header>\n"
    f"<section_header_level_1>{_BOX}The</section_header_level_1>\n"
    f"<text>{_BOX}The.</text>\n<text>{_BOX}In.</text>\n"
    f"<unordered_list><list_item>{_BOX}· The.</list_item>\n"
    f"<list_item>{_BOX}· The.</list_item>\n</unordered_list>\n"
    f"<otsl>{_BOX}<ched>Total<lcel><nl><rhed>Total<fcel>1<nl>"
    f"<caption>{_BOX}Table 1: The.</caption></otsl>\n"
    f"<picture>{_BOX}<caption>{_BOX}Figure 1: The.</caption></picture>\n"
    f"<formula>{_BOX}\\frac {{ 1 }} {{ 2 }}</formula>\n"
    f"<footnote>{_BOX}1 The.</footnote>\n"
    f"<page_footer>{_BOX}1</page_footer>\n</doctag><|end_of_text|>"
)
_LABELLED = (
    ("title", "# The  \n\n"),
    ("text", "The.  \n\n"),
    ("text", "In.  \n\n"),
    ("sub_title", "## The  \n\n"),
    ("equation", "\\[\\frac{1}{2} \\quad (1)\\]  \n\n"),
    ("image", ""),
    ("image_caption", "<center>Figure 1: The. </center>  \n\n"),
    ("table", ""),
    ("table_caption", f"Table 1: The.   \n\n{_HTML}  \n\n"),
)
_CORNERS = [115, 88, 882, 104]
_MARKDOWN = f"# The\n\n## The\n\n{_HTML}\n\n| A | B |\n| --- | --- |\n| 1 | 2 |\n\n"
_FRONT_MATTER = (
    "---\nprimary_language: en\nis_rotation_valid: True\nrotation_correction: 0\n"
    "is_table: False\nis_diagram: False\n---\n"
)
_DIVS = '<div data-bbox="115 88 882 104" data-label="Text"><p>The.</p></div>\n' * 2 + _HTML

SCAFFOLDS = {
    "doctags": _DOCTAGS,
    "grounding": "".join(
        f"<|ref|>{label}<|/ref|><|det|>[{_CORNERS}]<|/det|>\n{text}" for label, text in _LABELLED
    ),
    "det": "".join(
        f"<|det|>{label} {_CORNERS}<|/det|>{text.strip('# ').strip()}\n"
        for label, text in _LABELLED
    ),
    "markdown": _MARKDOWN,
    "olmocr": _FRONT_MATTER + _MARKDOWN,
    "lighton": f"![image](image_1.png)\n\n{_MARKDOWN}",
    "dots": json.dumps([{"bbox": _CORNERS, "category": "Text", "text": "The."}] * 2),
    "chandra": _DIVS,
    "chandra-2": _DIVS,
}
