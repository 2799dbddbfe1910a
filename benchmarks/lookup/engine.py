"""granite-docling reads a folder of PDFs with look-up drafts, and some of them again without.

    python -m benchmarks.lookup.engine PDFS [--pages 20] [--timed 5] [--save REPLIES]

The first page of each goes through chat, one at a time, with the reference that `/v1/ocr` would
send as its `prediction`. Times are the engine's own, from the first token to the last. Only the
server with drafts pays for log-probabilities, which say whether a difference began at a near-tie.
A page that the model does not finish counts in no figure, since a loop is easy to draft.
"""

import argparse
import base64
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.lookup import recordings
from benchmarks.timing import exclusive
from support import results
from support.ocr.pages import saved
from support.serving import Server, serve

# In nats: two steps of bfloat16 for a logit between 16 and 32.
NEAR_TIE = 0.25
MAX_TOKENS = 3000
METRICS = ("vllm:request_decode_time_seconds_sum", "vllm:spec_decode_num_accepted_tokens_total")


class Reading(NamedTuple):
    reply: dict
    seconds: float
    accepted: float

    @property
    def choice(self) -> dict:
        return self.reply["choices"][0]

    @property
    def tokens(self) -> list[int]:
        return self.choice["token_ids"]

    @property
    def steps(self) -> float:
        return max(len(self.tokens) - self.accepted, 1)


def read(server: Server, pdf: Path, layer: Path | None, logprobs: bool = False) -> Reading:
    """`layer` is the PDF to draft from."""
    image, *_ = recordings.prepare(pdf)
    url = f"data:image/png;base64,{base64.b64encode(saved(image, 'PNG')).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": MAX_TOKENS}
    body["return_token_ids"] = True
    if layer:
        body["prediction"] = {"type": "content", "content": recordings.prepare(layer)[1]}
    if logprobs:
        body |= {"logprobs": True, "top_logprobs": 4, "return_tokens_as_token_ids": True}
    before = [server.metric(name) for name in METRICS]
    with exclusive():
        reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    after = [server.metric(name) for name in METRICS]
    return Reading(reply, *(now - then for now, then in zip(after, before, strict=True)))


def margin(on: Reading, off: Reading) -> float | None:
    """Where they first differ: by how much the server with drafts preferred its own token."""
    for ours, theirs, odds in zip(
        on.tokens, off.tokens, on.choice["logprobs"]["content"], strict=False
    ):
        if ours != theirs:
            others = {each["token"]: each["logprob"] for each in odds["top_logprobs"]}
            return odds["logprob"] - others.get(f"token_id:{theirs}", -float("inf"))
    return None


def steps_row(readings: list[Reading], unfinished: int) -> results.Row:
    tokens = sum(len(each.tokens) for each in readings)
    return {
        "pages": len(readings),
        "unfinished, left out": unfinished,
        "tokens": tokens,
        "tokens a step": tokens / sum(each.steps for each in readings),
        "the median page's": statistics.median(len(each.tokens) / each.steps for each in readings),
    }


def time_row(pairs: list[tuple[Reading, Reading]]) -> results.Row:
    """By the token, since replies that part at a near-tie differ in length."""
    on, off = (
        1e3 * sum(each.seconds for each in arm) / sum(len(each.tokens) for each in arm)
        for arm in zip(*pairs, strict=True)
    )
    margins = [gap for pair in pairs if (gap := margin(*pair)) is not None]
    return {
        "pages": len(pairs),
        "ms of decoding a token": on,
        "`--drafts off`": off,
        "ratio": on / off,
        "pages that differ": len(margins),
        "of which from a near-tie": sum(gap <= NEAR_TIE for gap in margins),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pdfs", type=Path)
    parser.add_argument("--pages", type=int, default=20, help="to finish, in the order of names")
    parser.add_argument("--timed", type=int, default=5, help="of them, to read without drafts too")
    parser.add_argument("--save", type=Path, help="a folder for the replies, to replay or fit")
    args, recorder = results.parse(
        "lookup_engine", parser, free=["pdfs", "save"], flags="both servers"
    )
    finished, unfinished = {}, 0
    with serve(recordings.GRANITE, "--drafts", "on", *args.flags) as server:
        for pdf in sorted(args.pdfs.glob("*.pdf")):
            on = read(server, pdf, pdf, logprobs=True)
            reason = on.choice["finish_reason"]
            print(
                f"{pdf.name}: {len(on.tokens)} tokens, {on.steps:.0f} steps, {reason}", flush=True
            )
            if args.save:
                args.save.mkdir(parents=True, exist_ok=True)
                (args.save / f"{pdf.stem}.json").write_text(json.dumps(on.reply))
            if reason == "stop":
                finished[pdf] = on
            unfinished += reason != "stop"
            if len(finished) == args.pages:
                break
    if not finished:
        raise SystemExit(f"The model finished no PDF in {args.pdfs}.")
    recorder.save("steps", [steps_row(list(finished.values()), unfinished)])
    if args.timed:
        pairs = []
        with serve(recordings.GRANITE, "--drafts", "off", *args.flags) as server:
            for pdf, on in list(finished.items())[: args.timed]:
                pairs.append((on, off := read(server, pdf, None)))
                times = f"{on.seconds:.1f} s against {off.seconds:.1f} s"
                print(f"{pdf.name}: {times}, margin {margin(on, off)}", flush=True)
        recorder.save("time", [time_row(pairs)])


if __name__ == "__main__":
    main()
