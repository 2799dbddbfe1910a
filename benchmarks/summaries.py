"""The tables that are computed from the result files: the README's, and the bystander's."""

import math

from support.results import Row, Run, cell

WORST_ROWS, STEEPEST_ROWS = 4, 6
GROWTH = ("CPU against a tenth", "MiB against a tenth")
WAITS = ("longest pause, s", "slowest probe, s")
STOCK = "`vllm serve`"


def headlines(files: dict[str, list[Run]]) -> list[Row]:
    """Only served work belongs here. The peer is stock vLLM, unless the row names another."""

    def part(name: str, wanted: str) -> tuple[list[Row], str]:
        (run,) = (run for run in files[name] if wanted in run["parts"])
        where = run["machine"] + ("; carried over" if "carried_over" in run else "")
        return run["parts"][wanted], where

    def column(rows: list[Row], name: str, between: str = ", ") -> str:
        """The medians, without their ranges."""
        values = (row[name] for row in rows)
        return between.join(cell(each[0] if isinstance(each, list) else each) for each in values)

    pages, ocr_on = part("ocr_throughput", "pages")
    pdfs, scans, drafting = (
        [row for row in pages if word in row["arm"]] for word in ("PDFs", "scans", "n-gram")
    )

    def ocr(what: str, ours: list[Row], name: str) -> tuple[str, str, str]:
        title = f"[DeepSeek-OCR](docs/results.md#deepseek-ocr), {what}"
        figures = f"{column(ours, name)} against {column(drafting, name)} with its own drafts"
        return title, figures, f"{ocr_on}; forced text"

    def start(what: str, name: str, anchor: str) -> tuple[str, str, str]:
        rows, where = part("start", name)
        ours, theirs = ([row for row in rows if row["server"] == s] for s in ("Galley", STOCK))
        caches, seconds = column(ours, "caches", " and "), "to the first token, s"
        return (
            f"[{what}](docs/results.md#{anchor}), seconds to the first token, {caches}",
            f"{column(ours, seconds, ' and ')} against {column(theirs, seconds, ' and ')}",
            where,
        )

    steps, steps_on = part("lookup_engine", "steps")
    decoding, _ = part("lookup_engine", "time")
    chat, chat_on = part("drafts", "chat")
    speed, speed_on = part("start", "speed")
    top_p = [row for row in speed if "top_p" in row["sampling"]]
    mtp, mtp_on = part("mtp", "same")
    mtp = [row for row in mtp if not row.get("temperature")]
    schema, schema_on = part("throughput", "schema")
    requests, requests_on = part("frontend", "requests")
    burst, burst_on = part("stress", "overflow")
    probes = [row for row in burst if "probe" in row["measure"]]
    lines = [
        ocr("born-digital PDFs, pages a second", pdfs, "pages a second"),
        ocr("seconds for one such page alone", pdfs, "one page alone, s"),
        ocr("scans, pages a second", scans, "pages a second"),
        (
            "[granite-docling](docs/results.md#drafts-on-real-pages), real pages",
            f"{column(steps, 'tokens a step')} tokens a step; {column(decoding, 'ratio')} of the "
            "decoding time with `--drafts off`",
            f"{steps_on}; real weights",
        ),
        (
            "[A file with an edit](docs/results.md#drafts-in-chat), and `prediction`",
            f"{column(chat[-1:], 'ratio')} times the tokens a second with `--drafts off`",
            f"{chat_on}; real weights",
        ),
        start("SmolLM2's start", "text", "the-start"),
        start("DeepSeek-OCR's start", "ocr", "deepseek-ocrs-start"),
        (
            "[SmolLM2 with `top_p`](docs/results.md#the-start), tokens a second at "
            f"{column(top_p, 'streams')} streams",
            f"{column(top_p, 'ratio')} times",
            f"{speed_on}; real weights",
        ),
        (
            f"[MTP](docs/results.md#mtp), tokens a second at {column(mtp, 'streams')} streams",
            f"{column(mtp, 'ratio')} times",
            mtp_on,
        ),
        (
            "[Structured output](docs/results.md#structured-output), tokens a second at "
            f"{column(schema, 'streams')} streams",
            f"{column(schema, 'ratio')} times",
            schema_on,
        ),
        (
            "[API process](docs/results.md#the-api-process), CPU time for a small request at "
            "1, 16, 128 clients",
            f"{column(requests, 'ratio')} times",
            requests_on,
        ),
        (
            "[Burst of 4,000](docs/results.md#overload-and-failures), median and slowest probe, ms",
            f"{column(probes, 'Galley', ' and ')} against {column(probes, STOCK, ' and ')}",
            burst_on,
        ),
    ]
    header = ("measure", f"Galley against {STOCK}", "on")
    return [dict(zip(header, line, strict=True)) for line in lines]


def bystander(runs: list[Run]) -> tuple[list[Row], ...]:
    """How many requests kept each wait under a second, the worst ones, and the steepest costs."""

    def wait(row: Row) -> float:
        return max(math.inf if row[name] == "failed" else row[name] for name in WAITS)

    rows = [row for run in runs for part in run["parts"].values() for row in part]
    counts, worst = [], []
    for server in sorted({row["server"] for row in rows}):
        own = sorted((row for row in rows if row["server"] == server), key=wait, reverse=True)
        quick = sum(wait(row) < 1 for row in own)
        counts.append({"server": server, "requests run": len(own), "both waits under 1 s": quick})
        waits = ("server", "request", "status", *WAITS)
        worst += [{name: row[name] for name in waits} for row in own[:WORST_ROWS]]
    grown = [row for row in rows if all(isinstance(row.get(name), float) for name in GROWTH)]
    grown.sort(key=lambda row: -max(row[name] for name in GROWTH))
    shown = ("server", "request", "frontend CPU, s", GROWTH[0], "MiB", GROWTH[1])
    steepest = [{name: row[name] for name in shown} for row in grown[:STEEPEST_ROWS]]
    return tuple(filter(None, (counts, worst, steepest)))
