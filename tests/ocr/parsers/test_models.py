"""The formats of olmOCR, LightOnOCR, dots.ocr and Chandra. The samples are made up."""

import json

import pytest

from galley.server.ocr.parsers.figures import olmocr_says_turned
from galley.server.ocr.parsers.formats import parse
from tests.ocr.parsers.test_formats import read

FRONT_MATTER = (
    "---\nprimary_language: en\nis_rotation_valid: True\nrotation_correction: 0\n"
    "is_table: False\nis_diagram: False\n---"
)
TABLE = "<table><tr><th>A</th></tr><tr><td>1</td></tr></table>"


def test_olmocr():
    figure = "![A chart [left] of sales](page_200_400_600_800.png)"
    in_cell = TABLE.replace("1", "1![Logo](page_0_0_20_20.png)")
    output = f"{FRONT_MATTER}\n# Report\n\nLet \\( x_1 \\).\n{figure}\nAfter\n\n{in_cell}"
    assert [(b.kind, b.content, b.box) for b in parse("olmocr", output, (768, 1024))] == [
        ("title", "# Report", None),
        ("text", "Let \\( x_1 \\).", None),
        ("image", "", (100, 200, 400, 600)),
        ("text", "After", None),
        ("table", TABLE, None),
        ("image", "", (0, 0, 10, 10)),
    ]


def test_olmocrs_front_matter_is_never_text():
    for end in range(len("---\nprimary_language:"), len(FRONT_MATTER) + 1):
        assert read("olmocr", FRONT_MATTER[:end]) == []
    assert read("olmocr", "---\nName: Ada\n\nText")[-1] == ("text", "Text")
    assert olmocr_says_turned(FRONT_MATTER.replace("True", "False"))
    assert not olmocr_says_turned(f"{FRONT_MATTER}\nis_rotation_valid: False")


def test_lighton():
    output = (
        '<div style="display: flex">\n  ![image](image_1.png)\n  <p><strong>In</strong></p></div>\n'
        "![image](image_2.png)100,200,300,400\n\n"
        "Let \\$x_1\\$ cost \\$5 or \\$6.\n\n```\n<div>![image](image_3.png)\n```"
    )
    assert [(b.kind, b.content, b.box) for b in parse("lighton", output, (500, 2000))] == [
        ("text", "<strong>In</strong>", None),
        ("image", "", (50, 400, 150, 800)),
        ("text", "Let $x_1$ cost $5 or $6.", None),
        ("code", "```\n<div>![image](image_3.png)\n```", None),
    ]


def test_dots():
    texts = {
        "Page-header": "Draft",
        "Title": "# Report",
        "Section-header": "Part",
        "Text": 'He wrote "a"}, "text": **é** 😀',
        "List-item": "- 5 pears",
        "Formula": "\\frac{a}{b}",
        "Table": TABLE,
    }
    cells = [{"bbox": [0, 0, 854, 1106], "category": key, "text": texts[key]} for key in texts]
    cells.append({"category": "Picture", "bbox": [854, 1106, 1708, 2212]})
    blocks = parse("dots", json.dumps(cells, indent=1), (1700, 2200))

    assert [(block.kind, block.content) for block in blocks] == [
        ("header", "Draft"),
        ("title", "# Report"),
        ("title", "## Part"),
        ("text", texts["Text"]),
        ("list", "- 5 pears"),
        ("equation", "$$\\frac{a}{b}$$"),
        ("table", TABLE),
        ("image", ""),
    ]
    # The model's processor makes 1708 x 2212 of this page.
    assert (blocks[0].box, blocks[-1].box) == ((0, 0, 850, 1100), (850, 1100, 1700, 2200))


@pytest.mark.parametrize(
    ("output", "texts"),
    [
        ('[{"text": "A 5" nail"}, {"text": "$\\alpha$"}]', ['A 5" nail', "$\\alpha$"]),
        ('[{"text": "a"} {"bbox": [1, 2], "text": "b\\u00', ["a", "b"]),
        ('```json\n[{"text": "a"}]\n```', ["a"]),
        ('{"text": "a"}\n```', ["a"]),
        ("[]", []),
        ("[1] Plain text", ["[1] Plain text"]),
    ],
)
def test_dots_loses_no_text_to_bad_json(output, texts):
    assert [content for _, content in read("dots", output)] == texts


def div(label, content, box="[0, 0, 512, 512]"):
    return f'<div data-bbox="{box}" data-label="{label}">{content}</div>\n'


def test_chandra():
    inner = "<ul><li><p>pear</p></li></ul>"
    output = (
        div("Page-Header", "Draft")
        + div("Section-Header", "<h2>R&amp;D</h2>")
        + div("Text", "<p><del>$900</del> <b>Due:</b>now, <i>net</i>.</p><p>H<sub>2</sub>O</p>")
        + div("Text", "<p>If <math>x<y</math>, <math>\\pm</math>5 and a<b or c>d</p>")
        + div("Equation-Block", '<p><math display="block">a_1 &amp; b</math></p>')
        + div("List-Group", f'<ol start="3"><li>a{inner}</li><li>(b) c</li></ol>')
        + div("Form", '<input checked="" type="checkbox"/>Paid <input type="text" value="12">')
        + div("Code-Block", "<pre><code>if a &lt; b:\n    pass</code></pre>")
        + div("Figure", '<img alt="x > y"/><div><p>Sales</p></div>')
        + div("Table", f'<table border="1"><tr><td colspan="2"><b>A</b><td>{TABLE}</table>')
        + div("Table", "")
        + div("Blank-Page", "An empty page.")
    )
    assert read("chandra", output) == [
        ("header", "Draft"),
        ("title", "## R&D"),
        ("text", "~~$900~~ <b>Due:</b>now, *net*.\n\nH<sub>2</sub>O"),
        ("text", "If $x< y$, $\\pm$ 5 and a&lt;b or c>d"),
        ("equation", "$$a_1 & b$$"),
        ("list", "3. a\n   - pear\n- (b) c"),
        ("text", "☑ Paid 12"),
        ("code", "```\nif a < b:\n    pass\n```"),
        ("image", ""),
        ("text", "Sales"),
        ("table", '<table><tr><td colspan="2"><b>A</b></td><td>A 1</td></tr></table>'),
        ("table", ""),
    ]


@pytest.mark.parametrize(
    ("output_format", "box"), [("chandra", "[0, 256, 512, 1024]"), ("chandra-2", "0 250 500 1000")]
)
def test_each_chandra_has_its_own_scale(output_format, box):
    output = div("Text", "a", box).replace("</div>", "") + div("Text", "b", "x") + "c"
    assert [(block.content, block.box) for block in parse(output_format, output, (100, 200))] == [
        ("a", (0, 50, 50, 200)),
        ("b", None),
        ("c", None),
    ]
