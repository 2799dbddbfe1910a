"""Files on which granite-docling went wrong without a flag, with its recorded replies."""

import re
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("cases")
CHINESE = ["仓库通知", "北仓库将于三月关闭维修。", "请在星期五之前归还钥匙。"]


@pytest.fixture
def case(read):
    def case(name, reply=None, **options):
        answer = (CASES / f"{name}.doctags").read_text() if reply is None else reply
        return read((CASES / f"{name}.pdf").read_bytes(), answer, **options)

    return case


def test_a_table_that_the_model_found_empty_comes_back_as_its_rows(case):
    read = case("table-dense")
    header, _, *rows = re.findall(r"(?m)^\| (.*) \|$", read.text)
    assert header == "Order Date | Effective | Received | Supplier | Depot | No. Of | Status"
    assert rows[1].split(" | ") == [
        "08/11/2031", "08/03/2031", "07/17/2031", "Pasta Trading, Inc.", "Northgate", "287",
        "Delivered Complete",
    ]  # fmt: skip
    assert [len(row.split(" | ")) for row in rows] == [7] * 36
    assert (read.page.outcome, read.said("mended")) == ("stop", {"missing_text"})


def test_a_form_has_its_values_and_ticks(case):
    assert case("form").page.markdown.split("\n\n")[1:] == [
        "Department: Logistics",
        "Days requested: 12",
        "- [x] Paid leave",
        "- [ ] Unpaid leave",
        "- [x] Approved by manager",
        "- [ ] Refused by manager",
    ]


def test_a_tick_that_the_model_contradicts_is_put_right(case):
    reply = (CASES / "form.doctags").read_text()
    reply = re.sub(
        r"<text>(.*)✔(.*)</text>", r"<checkbox_unselected>\1☑\2</checkbox_unselected>", reply
    )
    assert case("form", reply).page.markdown == case("form").page.markdown


@pytest.mark.parametrize(("name", "reply"), [("cjk-mixed", None), ("cjk-unembedded", "")])
def test_chinese_comes_back_whether_or_not_a_font_draws_it(case, name, reply):
    read = case(name, reply)
    assert read.text.split()[-3:] == CHINESE
    assert ("Total: 1,250.00" in read.text) == (name == "cjk-mixed")


def test_a_contract_keeps_its_strike_link_levels_and_notes(case):
    read = case("contract")
    lines = read.page.markdown.split("\n\n")
    headings = ["# Supply agreement", "## 1 Prices", "### 1.1 Monthly fee", "#### 1.1.1 Billing"]
    assert [line for line in lines if line[0] == "#"] == headings
    assert "The monthly fee is ~~$900~~ $750 and the deposit is $100 per site." in lines
    assert (
        "Quote cost_centre_id and write to accounts_payable@example.com. The terms are on the "
        "[supplier portal](https://example.com/portal) and at https://example.com/terms_v2."
    ) in lines
    assert "> Note: Legal says this clause is void." in lines
    assert "> Note: Amended: notice period is 60 days." in lines
    assert read.page.outcome == "stop"


def test_a_request_can_turn_the_check_off(case):
    read = case("contract", check_text=False)
    assert "~~" not in read.text
    assert "text_layer" not in read.said("checked")


def test_text_with_neither_a_font_nor_a_known_encoding_is_flagged(read):
    data = (CASES / "cjk-mixed.pdf").read_bytes().replace(b"/UniGB-UCS2-H", b"/Identity-H  ")
    data = data.replace(b"(GB1)", b"(Own)")
    found = read(data, (CASES / "cjk-mixed.doctags").read_text())
    assert (found.text, found.page.outcome) == ("Invoice 2031-044\n\nTotal: 1,250.00", "doubt")
