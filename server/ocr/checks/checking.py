"""Runs a page's check in a worker, and has the model read again what it left out."""

import asyncio
from dataclasses import replace

from galley.server.core.errors import ApiError
from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box
from galley.server.documents.jobs import Geometry, PageRef
from galley.server.documents.layer import Layer
from galley.server.documents.pool import WorkerBugError, WorkerError
from galley.server.ocr.checks.page import check
from galley.server.ocr.parsers.blocks import Block
from galley.server.ocr.reading import Reader
from galley.server.ocr.reply import PageResult


async def checked(reader: Reader, page: PageRef, layer: Layer, result: PageResult) -> PageResult:
    geometry = result.geometry
    assert geometry
    # On a scan, the reader has already looked for ink that no block covers.
    artwork = all(finding.kind != "ink" for finding in result.findings)
    try:
        report = await reader.work(check, layer, result.blocks, geometry.size, None, artwork)
        if report.wanted:
            async with asyncio.TaskGroup() as group:
                tasks = {
                    box: group.create_task(_crop(reader, result.index, page, geometry, box, layer))
                    for box in report.wanted
                }
            crops = {box: task.result() for box, task in tasks.items()}
            report = await reader.work(check, layer, result.blocks, geometry.size, crops, artwork)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    except (WorkerError, WorkerBugError):
        failure = Finding("doubt", "text_layer", "The check against the file's own text failed.")
        return replace(result, findings=[*result.findings, failure])
    result = replace(result, blocks=report.blocks, findings=[*result.findings, *report.findings])
    if result.finish_reason in ("length", "repetition") and report.is_whole and not result.doubts:
        ending = Finding(
            "mended", "unfinished", "The model did not finish, but no text is missing."
        )
        return replace(
            result, finish_reason="stop", error=None, findings=[*result.findings, ending]
        )
    return result


async def _crop(
    reader: Reader, index: int, page: PageRef, geometry: Geometry, box: Box, layer: Layer
) -> list[Block] | None:
    try:
        read = await reader.region(index, page, geometry, box, layer)
    except ApiError as error:
        if error.status not in (400, 413):  # The model may refuse a very narrow picture.
            raise
        return None
    return read.blocks if read.finish_reason == "stop" else None
