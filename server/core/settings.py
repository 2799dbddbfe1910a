"""Galley's own flags for `galley serve`. Every other flag goes to vLLM."""

import argparse
import contextlib
import math
import os
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

from galley.server.core.options import flag_field, given_flags, positive_int

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Set for the server of one of several models.
BEHIND_FRONT = "_GALLEY_BEHIND_FRONT"

Mtp = Literal["auto", "off"] | int

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
_model = partial(flag_field, "model")
_server = partial(flag_field, "server")
_store = partial(flag_field, "store")
_http = partial(flag_field, "HTTP, as in vLLM")


def _mtp(text: str) -> Mtp:
    if text in ("auto", "off"):
        return cast(Mtp, text)
    try:
        return positive_int(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not auto, off or a positive number of draft tokens"
        ) from None


def _port(text: str) -> int:
    if text.startswith("tcp://"):
        raise argparse.ArgumentTypeError(
            "it holds a URL, which Kubernetes sets for a Service named galley; "
            "set enableServiceLinks: false on the pod"
        )
    if not (text.isascii() and text.isdigit() and int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return value


def _days(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 36500:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days above 0 and up to 36500")


@dataclass(frozen=True)
class Settings:
    recipe: str | None = _model(
        None,
        "a file that extends the built-in recipe, a built-in recipe's name, or none",
        "FILE|NAME|none",
    )
    mtp: Mtp = _model(
        "auto",
        "multi-token prediction with K draft tokens; auto follows the recipe (default)",
        "auto|off|K",
        type=_mtp,
    )
    drafts: str = _model(
        "auto",
        "draft from a PDF's text, a `prediction` and the prompt; auto is on for OCR (default)",
        choices=("auto", "on", "off"),
    )
    anchored_window: int | None = _model(
        None,
        "attend to the prompt and the last W tokens only; this changes the output",
        "W",
        type=positive_int,
    )
    kernels: bool = _model(
        True,
        "off runs vLLM's kernels wherever ours replace them (default on)",
        choices=("on", "off"),
    )

    host: str = _server("127.0.0.1", "address to listen on (default 127.0.0.1)")
    port: int = _server(8000, "port (default 8000)", type=_port)
    uds: str | None = _server(None, "listen on a Unix socket instead", "PATH")
    headless: bool = _server(False, "run engine workers only, with no API", action="store_true")
    api_server_count: int | None = _server(
        None,
        "frontend processes (default 1)",
        "N",
        type=positive_int,
        names=["--api-server-count", "-asc"],
    )
    shutdown_timeout: float = _server(
        60.0,
        "how long running requests may take to finish after SIGTERM (default 60)",
        "SECONDS",
        type=_seconds,
    )
    stall_timeout: float | None = _server(
        None,
        "give up on an engine that has work and makes no progress for this long "
        "(default 120 on a GPU, 600 on the CPU; 0 never)",
        "SECONDS",
        type=_seconds,
    )
    log_format: str = _server("text", "default text", choices=("text", "json"))
    verbose: bool = _server(False, "show vLLM's own log during the start", action="store_true")

    store: str | None = _store(
        None,
        "where responses, files and batches are kept: a SQLite file, a postgresql:// URL, or none "
        "(default $XDG_STATE_HOME/galley/store.db, under ~/.local/state)",
        "FILE|URL|none",
    )
    store_days: float = _store(30.0, "how long they are kept (default 30)", "DAYS", type=_days)

    uvicorn_log_level: str = _http("info", "of the access log", choices=_LOG_LEVELS)
    disable_uvicorn_access_log: bool = _http(False, "no access log", action="store_true")
    disable_access_log_for_endpoints: str = _http("", metavar="ROUTE,ROUTE")
    disable_fastapi_docs: bool = _http(False, "no /, /docs, /openapi.json", action="store_true")
    root_path: str = _http("", "the prefix that a proxy strips", "PATH")
    sse_keep_alive_interval: float = _http(
        5.0,
        "send a comment on a stream that has been silent this long (default 5; 0 never)",
        "SECONDS",
        type=_seconds,
    )
    ssl_keyfile: str | None = _http(None, metavar="FILE")
    ssl_certfile: str | None = _http(None, metavar="FILE")
    ssl_ca_certs: str | None = _http(None, metavar="FILE")
    ssl_cert_reqs: int = _http(0, type=int, choices=(0, 1, 2))
    ssl_ciphers: str | None = _http(None, metavar="LIST")

    # Not a flag. Names the flag of ours, if any, that may have taken the model as a value.
    greedy_flag: str | None = None
    # Not a flag. Whether this is one of several models, on the socket `uds`.
    behind_front: bool = False

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "Settings":
        converted = {"kernels": args.kernels != "off", "behind_front": BEHIND_FRONT in os.environ}
        return cls(**given_flags(args, cls) | converted)
