"""The smallest DOCX, PPTX and XLSX files that LibreOffice opens."""

import io
import zipfile

_BASE = "http://schemas.openxmlformats.org"
_RELATIONS = f"{_BASE}/officeDocument/2006/relationships"
_NAMES = (
    f'xmlns:r="{_RELATIONS}" xmlns:w="{_BASE}/wordprocessingml/2006/main" '
    f'xmlns:a="{_BASE}/drawingml/2006/main" xmlns:p="{_BASE}/presentationml/2006/main" '
    f'xmlns:wp="{_BASE}/drawingml/2006/wordprocessingDrawing" '
    f'xmlns:pic="{_BASE}/drawingml/2006/picture"'
)
_SIZE = 'cx="3000000" cy="2000000"'
_SHAPE = f'<a:xfrm><a:off x="0" y="0"/><a:ext {_SIZE}/></a:xfrm><a:prstGeom prst="rect"/>'
_FILL = '<a:blip r:link="picture"/><a:stretch><a:fillRect/></a:stretch>'


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def _relations(*links):
    """Each is an id, a type and a target."""
    rows = "".join(
        f'<Relationship Id="{name}" Type="{_RELATIONS}/{kind}" Target="{target}" '
        f'TargetMode="{"External" if ":" in target else "Internal"}"/>'
        for name, kind, target in links
    )
    return f'<Relationships xmlns="{_BASE}/package/2006/relationships">{rows}</Relationships>'


def _package(main, kind, members):
    types = (
        f'<Types xmlns="{_BASE}/package/2006/content-types">'
        '<Default Extension="rels" '
        'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        f'<Default Extension="xml" ContentType="application/xml"/><Override PartName="/{main}" '
        f'ContentType="application/vnd.openxmlformats-officedocument.{kind}.main+xml"/></Types>'
    )
    root = _relations(("main", "officeDocument", main))
    return zipped({"[Content_Types].xml": types, "_rels/.rels": root} | members)


def docx(*pages, picture=None):
    """A line on each page. `picture` is the URL of one that is linked and not embedded."""
    body = "".join(
        f"<w:p><w:pPr>{'<w:pageBreakBefore/>' * bool(index)}</w:pPr>"
        f"<w:r><w:t>{text}</w:t></w:r></w:p>"
        for index, text in enumerate(pages)
    )
    if picture:
        body += (
            f'<w:p><w:r><w:drawing><wp:inline><wp:extent {_SIZE}/><wp:docPr id="1" name="p"/>'
            f'<a:graphic><a:graphicData uri="{_BASE}/drawingml/2006/picture"><pic:pic>'
            f"<pic:blipFill>{_FILL}</pic:blipFill><pic:spPr>{_SHAPE}</pic:spPr></pic:pic>"
            "</a:graphicData></a:graphic></wp:inline></w:drawing></w:r></w:p>"
        )
    members = {
        "word/document.xml": f"<w:document {_NAMES}><w:body>{body}</w:body></w:document>",
        "word/_rels/document.xml.rels": _relations(
            *[("picture", "image", picture)] * bool(picture)
        ),
    }
    return _package("word/document.xml", "wordprocessingml.document", members)


def pptx(*slides, picture=None):
    numbers = range(1, len(slides) + 1)
    listed = "".join(f'<p:sldId id="{255 + n}" r:id="s{n}"/>' for n in numbers)
    members = {
        "ppt/presentation.xml": f"<p:presentation {_NAMES}><p:sldIdLst>{listed}</p:sldIdLst>"
        f"<p:sldSz {_SIZE}/></p:presentation>",
        "ppt/_rels/presentation.xml.rels": _relations(
            *((f"s{n}", "slide", f"slides/{n}.xml") for n in numbers)
        ),
    }
    linked = f"<p:pic><p:blipFill>{_FILL}</p:blipFill><p:spPr>{_SHAPE}</p:spPr></p:pic>"
    for number, text in zip(numbers, slides, strict=True):
        members[f"ppt/slides/{number}.xml"] = (
            f"<p:sld {_NAMES}><p:cSld><p:spTree>{linked * bool(picture)}<p:sp><p:spPr>{_SHAPE}"
            f"</p:spPr><p:txBody><a:bodyPr/><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:txBody>"
            "</p:sp></p:spTree></p:cSld></p:sld>"
        )
        links = [("picture", "image", picture)] * bool(picture)
        members[f"ppt/slides/_rels/{number}.xml.rels"] = _relations(*links)
    return _package("ppt/presentation.xml", "presentationml.presentation", members)


def xlsx(*sheets, formula=None):
    """A cell on each sheet, and under it `formula`, whose value was not saved."""
    numbers = range(1, len(sheets) + 1)
    names = f'xmlns="{_BASE}/spreadsheetml/2006/main" xmlns:r="{_RELATIONS}"'
    listed = "".join(f'<sheet name="S{n}" sheetId="{n}" r:id="s{n}"/>' for n in numbers)
    members = {
        "xl/workbook.xml": f"<workbook {names}><sheets>{listed}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": _relations(
            *((f"s{n}", "worksheet", f"worksheets/{n}.xml") for n in numbers)
        ),
    }
    computed = f'<row r="2"><c r="A2"><f>{formula}</f></c></row>' * bool(formula)
    for number, text in zip(numbers, sheets, strict=True):
        members[f"xl/worksheets/{number}.xml"] = (
            f'<worksheet {names}><sheetData><row r="1"><c r="A1" t="inlineStr"><is><t>{text}</t>'
            f"</is></c></row>{computed}</sheetData></worksheet>"
        )
    return _package("xl/workbook.xml", "spreadsheetml.sheet", members)
