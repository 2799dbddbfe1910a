"""`galley ocr`: files and folders to Markdown and figures, through a running server."""

import argparse
import asyncio
import sys
from pathlib import Path

from rich import progress
from rich.console import Console

from galley.recipes.secrets import hide
from galley.server.core.options import option, positive_int
from galley.server.ocr_client import summary
from galley.server.ocr_client.batch import Batch, File
from galley.server.ocr_client.client import Client, ServerError
from galley.server.ocr_client.folder import Results
from galley.server.ocr_client.inputs import Input, find_inputs
from galley.server.ocr_client.manifest import write_manifest
from galley.server.ocr_client.orphans import find_orphans, prune
from galley.server.ocr_client.record import FolderError

FAILED, FLAGGED, INTERRUPTED = 1, 3, 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="PDFs, images and Office files; folders are searched to any depth",
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="where the results go; pages that are already there are not read again",
    )
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000", help="the server (default %(default)s)"
    )
    option(parser, "--api-key", metavar="KEY", help="the server's key")
    parser.add_argument("--model", help="which of the server's OCR models (default: its first)")
    parser.add_argument("--image-mode", metavar="MODE", help="one of the model's resolution modes")
    parser.add_argument(
        "--boxes", action="store_true", help="draw the layout and doubts on each page"
    )
    parser.add_argument(
        "--no-headers",
        action="store_true",
        help="leave page headers and footers out of the Markdown",
    )
    parser.add_argument(
        "--prune", action="store_true", help="remove unedited results whose source has gone"
    )
    parser.add_argument(
        "--jobs",
        type=positive_int,
        default=32,
        metavar="N",
        help="requests at once (default %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        inputs = find_inputs(args.inputs)
        if all(item.passed_over for item in inputs):
            for line in summary.passed_over(inputs):
                _print(line)
            raise FolderError("Found no PDF, image or Office file.")
        args.out.mkdir(parents=True, exist_ok=True)
    except (FolderError, OSError) as error:
        _print(f"galley: {error}", error=True)
        return FAILED

    files = [
        File(item.name, item.path, Results(args.out, item.name), item.failure)
        for item in inputs
        if not item.passed_over
    ]
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=600,  # On a CPU, pages arrive minutes apart.
    )
    client = Client(
        args.url, args.api_key, args.model, args.image_mode, lambda why: _print(why, error=True)
    )
    batch = Batch(client, bar, args.jobs, args.boxes, headers=not args.no_headers)
    status, stop = 0, None
    try:
        with bar:
            asyncio.run(batch.run(files, args.image_mode))
    except KeyboardInterrupt:
        status, stop = INTERRUPTED, "Interrupted."
    except ServerError as error:
        status, stop = FAILED, str(error)

    if any(file.frames or file.failure for file in files):
        try:
            _conclude(args, inputs, files, pruning=args.prune and not stop)
        except OSError as error:
            status, stop = FAILED, f"The manifest could not be written: {error}."
    if stop:
        resumable = any(file.read or file.kept for file in files)
        _print(f"galley: {stop}" + " Run the same command to carry on." * resumable, error=True)
        return status
    if any(file.failure for file in files):
        return FAILED
    return FLAGGED if any(file.flagged for file in files) else 0


def _conclude(
    args: argparse.Namespace, inputs: list[Input], files: list[File], pruning: bool
) -> None:
    passed = [item for item in inputs if item.passed_over]
    orphans = find_orphans(args.out, args.inputs, inputs)
    for orphan in orphans if pruning else ():
        prune(orphan, args.out)
    for line in (
        *summary.totals(files, args.out),
        *summary.passed_over(passed),
        *summary.orphaned(orphans, pruning),
        *summary.flagged(files),
    ):
        _print(line)
    for line in summary.failures(files):
        _print(line, error=True)
    write_manifest(args.out, args.inputs, files, passed, orphans)


def _print(line: str, error: bool = False) -> None:
    """Escapes control characters, since a file name may hold terminal escape codes."""
    plain = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in hide(line))
    print(plain, file=sys.stderr if error else sys.stdout, flush=True)
