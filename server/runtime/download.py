"""Fetches the weights from the hub while vLLM is being imported.

It is only a head start. vLLM fetches whatever is missing afterwards, and reports any failure.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import threading
from pathlib import Path
from typing import Any

from huggingface_hub import (
    hf_hub_download,
    list_repo_tree,
    snapshot_download,
    try_to_load_from_cache,
)
from tqdm import tqdm

from galley.recipes import mirrors
from galley.recipes.files import HUB_ID
from galley.server.core import cues
from galley.server.core.command_line import from_config
from galley.server.core.settings import DEFAULT_MODEL

REPORT_SECONDS = 0.5
_INDEX = "model.safetensors.index.json"
# What decides on the files, with vLLM's defaults.
_FLAGS = {
    "model": DEFAULT_MODEL,
    "revision": None,
    "download_dir": None,
    "load_format": "auto",
    "ignore_patterns": ["original/**/*"],
}


class Download:
    """Make it while no other thread is at work. `words` are vLLM's flags, not yet checked."""

    def __init__(self, words: list[str]) -> None:
        self._guess = guess = _guess(words)
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=_run, args=(guess,), name="Download", daemon=True)
        self._fetching = _is_on_the_hub(guess)
        if self._fetching:
            self._process.start()

    def finish(self, args: argparse.Namespace) -> None:
        """Wait for it, unless vLLM's own reading of the flags, with the recipe's, is another."""
        if not self._fetching:
            return
        if any(getattr(args, name) != getattr(self._guess, name) for name in _FLAGS):
            self._process.kill()
        self._process.join(REPORT_SECONDS)
        if self._process.is_alive():
            cues.send("phase", f"Downloading {args.model}")
            self._process.join()
        cues.send("download")


def weight_files(names: list[str], index: dict[str, Any] | None) -> list[str]:
    """Those of a repository's files that vLLM will load, if they are safetensors."""
    weights = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if mistral := [name for name in weights if name.startswith("consolidated")]:
        return mistral
    return sorted(set(index["weight_map"].values())) if index else weights


def _guess(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name, default in (_FLAGS | {"hf_token": None}).items():
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        parser.add_argument(*spellings, dest=name, default=default, nargs="?")
    guess, _ = parser.parse_known_args([*from_config(words), *words])
    if words and not words[0].startswith("-"):
        guess.model = words[0]
    return guess


def _is_on_the_hub(guess: argparse.Namespace) -> bool:
    plain = ("load_format", "ignore_patterns")
    return (
        bool(HUB_ID.fullmatch(guess.model or ""))
        and not os.path.exists(guess.model)
        and all(getattr(guess, name) == _FLAGS[name] for name in plain)
        and not mirrors.uses_modelscope()
        and "VLLM_MODEL_REDIRECT_PATH" not in os.environ
    )


def _run(guess: argparse.Namespace) -> None:
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")  # as vLLM does
    bars: list[Any] = []

    class Counting(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": False})
            bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            """`_report` does."""

    source = {"repo_id": guess.model, "revision": guess.revision, "token": guess.hf_token}
    cache = source | {"cache_dir": guess.download_dir}
    with contextlib.suppress(Exception):
        tree = list_repo_tree(**source)
        sizes = {each.path: getattr(each, "size", 0) for each in tree}
        index = _INDEX in sizes and Path(hf_hub_download(filename=_INDEX, **cache)).read_bytes()
        missing = [
            name
            for name in weight_files(list(sizes), json.loads(index) if index else None)
            if not try_to_load_from_cache(guess.model, name, guess.download_dir, guess.revision)
        ]
        if missing:
            total = sum(sizes[name] for name in missing)
            threading.Thread(target=_report, args=(bars, total), daemon=True).start()
            snapshot_download(allow_patterns=missing, tqdm_class=Counting, **cache)


def _report(bars: list[Any], total: int) -> None:
    unit, size = ("GB", 1e9) if total >= 1e10 else ("MB", 1e6)
    while not threading.Event().wait(REPORT_SECONDS):
        done = min(max((bar.n for bar in bars if bar.unit == "B"), default=0), total)
        cues.send("download", f"{done / size:,.0f} of {total / size:,.0f} {unit} downloaded")
