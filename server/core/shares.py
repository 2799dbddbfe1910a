"""What one of several models asks of the machine, and what it gets.

Its server and the front exchange these as files beside its socket.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Need:
    weights: int  # bytes in each worker
    has_cache: bool
    # The size of a GPU, or on the CPU what is free.
    memory: int
    gpus: int = 0  # that it can see
    workers: int = 1
    # The GPUs that it must use, if the choice has been made.
    devices: list[int | str] | None = None
    # --gpu-memory-utilization, which is for all the models together unless `is_own`.
    utilization: float = 1.0
    is_own: bool = False
    cache_bytes: int | None = None  # --kv-cache-memory-bytes


@dataclass(frozen=True)
class Share:
    """The first two are for a GPU, the others for the CPU."""

    devices: list[int | str] | None = None
    utilization: float = 0.0
    threads: int = 0
    cache_gib: int = 0


def need_file(socket: Path) -> Path:
    return socket.with_suffix(".need")


def share_file(socket: Path) -> Path:
    return socket.with_suffix(".share")


def publish(path: Path, value: Any) -> None:
    """A reader finds all of it or no file."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(value, default=asdict))
    draft.replace(path)


def read(path: Path) -> Any:
    """None until it has been published."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
