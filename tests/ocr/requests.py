"""What the tests of /v1/ocr send, and how they read a reply."""

import base64

from tests.ocr.script import region

TABLE = "<table><tr><td>A</td><td>B</td></tr><tr><td>1</td><td></td></tr></table>"
RICH = (
    region("header", "Draft")
    + region("title", "Report")
    + region("table", TABLE)
    + region("image", box=(67, 500, 333, 799))
    + region("image", box=(0, 0, 30, 30))
    + region("footer", "7")
)


def uri(data, media_type="application/pdf"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def outcomes(response):
    assert response.status_code == 200, response.text
    return [(page["finish_reason"], page["markdown"]) for page in response.json()["pages"]]
