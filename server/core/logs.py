"""One log format, text or JSON, for Galley, uvicorn and every process of vLLM."""

import json
import logging
import logging.config
import os
import re
import sys
import time
from contextvars import ContextVar
from pathlib import Path

import orjson

from galley.recipes.errors import CANNOT_WRITE
from galley.server.core import cues, noise
from galley.server.core.errors import ApiError

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

# vLLM applies this file in each of its processes; `handler` then reads the two variables.
_CONFIG = Path(__file__).with_name("logging.json")
_FORMAT_VARIABLE = "GALLEY_LOG_FORMAT"
_LEVEL_VARIABLE = "_GALLEY_LOG_LEVEL"
# Newlines are kept for tracebacks, but indented, so that no text can forge a record.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != 9}
_ESCAPES[10] = "\n  "


def field_name(text: str) -> str:
    """A client's field name, made safe for a header, a log record and a metric's label."""
    return re.sub(r"[^A-Za-z0-9_.\[\]-]", "?", text[:80]) or "?"


def configure(format: str = "text", level: str = "INFO") -> None:
    """Call before vllm is imported, and give uvicorn `log_config=None, access_log=False`."""
    os.environ[_FORMAT_VARIABLE] = format
    os.environ[_LEVEL_VARIABLE] = level.upper()
    if os.environ.get("VLLM_CONFIGURE_LOGGING") != "0":
        os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(_CONFIG))
    if format == "json":
        # Progress bars are not records.
        os.environ.setdefault("TQDM_DISABLE", "1")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    inherit()


def inherit() -> None:
    """Apply the format that `configure` set, if any, in this process or a parent."""
    if _LEVEL_VARIABLE in os.environ:
        logging.config.dictConfig(json.loads(_CONFIG.read_text()))


def handler() -> logging.Handler:
    """The factory that logging.json names. It also sets the levels, which that file cannot know."""
    level = os.environ.get(_LEVEL_VARIABLE, "INFO")
    logging.getLogger("galley").setLevel(level)
    logging.getLogger("vllm").setLevel(os.environ.get("VLLM_LOGGING_LEVEL", level).upper())
    logging.getLogger("uvicorn").setLevel(max(logging.WARNING, logging.getLogger("galley").level))
    logging.captureWarnings(True)
    stream = (_Cued if cues.VARIABLE in os.environ else logging.StreamHandler)(sys.stdout)
    stream.addFilter(_is_not_a_refusal)
    stream.addFilter(_shorten_disk_error)
    as_json = os.environ.get(_FORMAT_VARIABLE) == "json"
    stream.setFormatter(JsonFormatter() if as_json else TextFormatter())
    if as_json:
        _adopt_library_loggers(stream)
    return stream


def is_customised() -> bool:
    """Whether the operator has set up vLLM's log by its variables, and so wants to read it."""
    return (
        os.environ.get("VLLM_LOGGING_CONFIG_PATH") != str(_CONFIG)
        or os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG"
    )


class _Cued(logging.StreamHandler):  # type: ignore[type-arg]
    """Marks the records that even a quiet start shows."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if not _is_for_the_operator(record):
            return text
        return "\n".join(cues.line("show", line) for line in text.split("\n"))


def _is_for_the_operator(record: logging.LogRecord) -> bool:
    if record.levelno < logging.WARNING:
        return record.name == "galley"
    if record.name.startswith("vllm"):
        return not any(text in str(record.msg) for text in noise.WARNINGS)
    # Other libraries warn those who program with them.
    return record.name.startswith("galley") or record.levelno >= logging.ERROR


def _is_not_a_refusal(record: logging.LogRecord) -> bool:
    """vLLM logs a client's mistake as an error, and quotes it. The access log has its code."""
    if record.levelno != logging.ERROR or not record.name.startswith("vllm.entrypoints"):
        return True
    error = record.exc_info[1] if record.exc_info else None
    refused = isinstance(error, ApiError) and error.status < 500
    return not (refused or str(record.msg).startswith("Error with model"))


def _shorten_disk_error(record: logging.LogRecord) -> bool:
    """vLLM continues without a cache that it cannot write, but logs a traceback."""
    error = record.exc_info[1] if record.exc_info else None
    unwritable = isinstance(error, OSError) and error.errno in CANNOT_WRITE
    if unwritable and not logging.getLogger("vllm").isEnabledFor(logging.DEBUG):
        record.msg, record.args, record.exc_info = f"{record.getMessage()} {error}", (), None
    return True


def _adopt_library_loggers(stream: logging.Handler) -> None:
    """torch, transformers and others print to stderr by themselves, once they are imported."""
    for logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            for own in list(filter(_is_a_console, logger.handlers)):
                logger.removeHandler(own)
                logger.propagate = True
    # This one logs while torch is still being imported, under the handler that torch has set.
    early = logging.getLogger("torch.utils.cpp_extension")
    early.handlers, early.propagate = [stream], False


def _is_a_console(handler: logging.Handler) -> bool:
    return getattr(getattr(handler, "stream", None), "name", None) in ("<stdout>", "<stderr>")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = _encodable(record.getMessage())
        if (request_id := REQUEST_ID.get()) is not None:
            text += f" [{request_id}]"
        if record.exc_info:
            text += "\n" + _encodable(self.formatException(record.exc_info))
        if not text.isprintable():
            text = text.translate(_ESCAPES)
        clock = time.strftime("%m-%d %H:%M:%S", time.localtime(record.created))
        source = record.name.partition(".")[0]
        if record.processName != "MainProcess":
            source += f" ({record.processName})"
        return f"{clock} {record.levelname} {source}: {text}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        clock = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        entry = {
            "time": f"{clock}.{int(record.msecs):03d}Z",
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": _encodable(record.getMessage()),
            "request_id": REQUEST_ID.get(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = _encodable(self.formatException(record.exc_info))
        present = {name: value for name, value in entry.items() if value is not None}
        return orjson.dumps(present, default=str).decode()
