"""What must be settled in a process before vLLM or prometheus-client is imported."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from galley.server.core import cues, logs
from galley.server.core.errors import StartupError
from galley.server.core.limits import Limits
from galley.server.core.settings import Settings


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    tempfile.tempdir = None  # The recipe may have set TMPDIR.
    try:
        return tempfile.TemporaryDirectory(prefix="galley-", ignore_cleanup_errors=True)
    except OSError as error:
        raise StartupError(
            f"Cannot make a temporary folder: {error.strerror}. "
            "Set TMPDIR to a folder that is writable and has room."
        ) from None


def set_environment(
    settings: Settings, limits: Limits, scratch: Path, recipe: Iterable[str]
) -> None:
    """`recipe` names the variables that come from the recipe."""
    # Forking a process that has threads, as the frontend has while it loads, is not safe.
    fixed = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    # The engine core forks for grammars. With traces on, gRPC's fork handlers would deadlock there.
    fixed["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    if (settings.api_server_count or 1) > 1:
        # Always a new folder: counters left in an old one would be added to ours.
        (scratch / "metrics").mkdir()
        fixed["PROMETHEUS_MULTIPROC_DIR"] = str(scratch / "metrics")
    for name in recipe:
        if name in fixed and os.environ[name] != fixed[name]:
            raise StartupError(f"Galley sets {name} itself. Remove it from the recipe.")
    # Large models take longer than vLLM's ten minutes. A process that dies is noticed at once.
    defaults = {"VLLM_ENGINE_READY_TIMEOUT_S": "14400", "HF_HUB_DISABLE_TELEMETRY": "1"}
    # vLLM's CPU platform sets this too, but only once torch has read it.
    defaults["TORCHINDUCTOR_CPP_DYNAMIC_THREADS"] = "1"
    defaults |= _compile_caches()
    defaults |= Limits().engine_environment()
    # A --limit beats vLLM's variable for the same thing.
    fixed |= dict(limits.engine_environment().items() - defaults.items())
    # Only the changes: setproctitle finds its memory through the first variable.
    os.environ.update((defaults | dict(os.environ) | fixed).items() - os.environ.items())


def _compile_caches() -> dict[str, str]:
    """Beside vLLM's cache. torch would use the temporary folder, which the next pod lacks."""
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    root = Path(os.path.expanduser(os.environ.get("VLLM_CACHE_ROOT", f"{caches}/vllm"))).absolute()
    folders = {"TORCHINDUCTOR_CACHE_DIR": root / "inductor", "TRITON_CACHE_DIR": root / "triton"}
    for folder in folders.values():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    return {name: str(folder) for name, folder in folders.items() if os.access(folder, os.W_OK)}


def configure_logs(settings: Settings) -> None:
    logs.configure(settings.log_format)
    access = logging.getLogger("galley.access")
    level = settings.uvicorn_log_level.replace("trace", "debug").upper()
    access.setLevel("WARNING" if settings.disable_uvicorn_access_log else level)
    routes = settings.disable_access_log_for_endpoints.replace(",", " ").split()
    if routes:
        access.addFilter(lambda record: getattr(record, "fields", {}).get("route") not in routes)


def begin_start(settings: Settings) -> None:
    cues.send("format", settings.log_format)
    if not settings.verbose and not logs.is_customised():
        # The phases of several models would fill the log. Each still says if it takes long.
        cues.send("hold", "brief" if settings.behind_front else "")
    cues.send("phase", "Importing vLLM")
