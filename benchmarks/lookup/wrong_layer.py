"""granite-docling reads pages with another page's layer to draft from, and with `--drafts off`.

    python -m benchmarks.lookup.wrong_layer PAGES [--pages 6]

PAGES is from benchmarks.ocr_corpus. The pages that the model finished there are read again, by both
servers in turn. Times are the engine's own, from the first token to the last.
"""

import argparse
import itertools
from pathlib import Path

from benchmarks.lookup import engine, recordings
from benchmarks.timing import alternating, interval, settle, versus
from support import results
from support.serving import Server, serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pages", type=int, default=6)
    args, recorder = results.parse("wrong_layer", parser, free=["folder"])
    pages = list(recordings.finished(args.folder))[: args.pages]
    with serve(recordings.GRANITE) as on, serve(recordings.GRANITE, "--drafts", "off") as off:
        turns = {server: itertools.pairwise([*pages, pages[0]]) for server in (on, off)}

        def read(server: Server) -> engine.Reading:
            page, other = next(turns[server])
            settle()
            return engine.read(server, page, other if server is on else None)

        ours, theirs = alternating((on, off), len(pages), read).values()
    rates = [[len(each.tokens) / each.seconds for each in arm] for arm in (ours, theirs)]
    steps = sum(len(each.tokens) for each in ours) / sum(each.steps for each in ours)
    row = {"pages": len(pages)} | versus(*rates, "`--drafts off`") | interval(*rates)
    recorder.save("decoding", [row | {"tokens a step": steps}])


if __name__ == "__main__":
    main()
