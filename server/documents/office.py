"""DOCX, PPTX and XLSX to PDF, through LibreOffice in a sandbox."""

import asyncio
import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from galley.server.core.errors import ApiError, invalid
from galley.server.documents import kinds
from galley.server.documents.pool import TIMEOUT, WorkerPool, default_count
from galley.server.documents.sandbox import UNSUPPORTED

# Naming the filter keeps a disguised file away from LibreOffice's hundred other readers.
_FILTERS = {
    "docx": "MS Word 2007 XML",
    "pptx": "Impress MS PowerPoint 2007 XML",
    "xlsx": "Calc MS Excel 2007 XML",
}
_PACKAGES = {"docx": "writer", "pptx": "impress", "xlsx": "calc"}
_SETTINGS = """\
<oor:items xmlns:oor="http://openoffice.org/2001/registry">
<item oor:path="/org.openoffice.Office.Common/Security/Scripting">
<prop oor:name="DisableMacrosExecution"><value>true</value></prop>
<prop oor:name="BlockUntrustedRefererLinks"><value>true</value></prop>
</item>
</oor:items>
"""
_FOR_PYTHON = ("PYTHONPATH", "LD_LIBRARY_PATH")
_SANDBOX = (sys.executable, "-P", "-m", "galley.server.documents.sandbox")


class Office:
    def __init__(self, workers: WorkerPool, timeout: float = TIMEOUT) -> None:
        self._workers = workers
        self._timeout = timeout
        self._slots = asyncio.Semaphore(default_count())

    @contextlib.asynccontextmanager
    async def drawable(self, path: Path) -> AsyncIterator[Path]:
        """A PDF of an Office file, which lasts as long as the block. Any other file as it is."""
        if kinds.kind_of(kinds.head_of(path)) != "zip":
            yield path
            return
        suffix = await self._workers.run(kinds.office_suffix, path)
        folder = Path(tempfile.mkdtemp(prefix="galley-office-"))
        try:
            async with self._slots:
                converted = await self._convert(path, suffix, folder)
            yield converted
        finally:
            await asyncio.shield(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))

    async def _convert(self, path: Path, suffix: str, folder: Path) -> Path:
        package = f"libreoffice-{_PACKAGES[suffix]}"
        if not (program := shutil.which("soffice")):
            raise _unsupported(suffix, f"LibreOffice (Debian's {package}), which this server lacks")
        source = await asyncio.to_thread(_prepare, path, suffix, folder)
        command = [program, f"-env:UserInstallation={folder.as_uri()}"]
        command += ["--headless", "--norestore", f"--infilter={_FILTERS[suffix]}"]
        command += ["--convert-to", "pdf", "--outdir", str(folder), str(source)]
        try:
            status = await self._run(command, folder)
        except TimeoutError:
            raise _failed(f"took more than {self._timeout:g} seconds", "Split it") from None
        if status == UNSUPPORTED:
            needed = (
                "Linux 5.13 or later with Landlock, to confine LibreOffice; this server lacks it"
            )
            raise _unsupported(suffix, needed)
        if status or not source.with_suffix(".pdf").exists():
            cause = f"could not open the file: it is damaged or too large, or {package} is missing"
            raise _failed(cause, "Save it again")
        return source.with_suffix(".pdf")

    async def _run(self, command: list[str], folder: Path) -> int:
        # The server's other variables may hold credentials.
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "TMPDIR": str(folder)}
        environment |= {name: os.environ[name] for name in _FOR_PYTHON if name in os.environ}
        # uvloop starts a subprocess with a full fork, which stalls a process as large as ours.
        process = subprocess.Popen(  # noqa: ASYNC220
            [*_SANDBOX, str(folder), str(math.ceil(2 * self._timeout)), *command],
            env=environment | {"LANG": "C.UTF-8"},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            async with asyncio.timeout(self._timeout):
                while process.poll() is None:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return process.returncode


def _prepare(path: Path, suffix: str, folder: Path) -> Path:
    """Each document gets a new profile, so that none can leave anything for the next."""
    (folder / "user").mkdir()
    (folder / "user/registrymodifications.xcu").write_text(_SETTINGS)
    return shutil.copyfile(path, folder / f"document.{suffix}")


def _unsupported(suffix: str, needed: str) -> ApiError:
    message = f"Reading {suffix.upper()} needs {needed}. Export the document as a PDF instead."
    return invalid(message, param="document", code="unsupported_document")


def _failed(cause: str, advice: str) -> ApiError:
    message = f"LibreOffice {cause}. {advice}, or export it as a PDF."
    return invalid(message, param="document", code="invalid_document")
