"""`galley serve [MODEL] [FLAGS]`."""

import argparse
import importlib.util
import logging
import os
import sys
import tempfile
from pathlib import Path

from galley.server import process, settings, supervisor
from galley.server.errors import StartupError
from galley.server.guards import settings as guard_settings
from galley.server.guards.settings import GuardSettings
from galley.server.settings import DEFAULT_MODEL, Settings

NO_ENGINE = (
    "No engine is installed. In a clone of Galley run `make install`, or add an extra: "
    "`pip install '.[gpu]'` for an NVIDIA GPU, `uv pip install --overrides overrides.txt '.[cpu]'` "
    "for the CPU."
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="galley serve",
        usage="galley serve [MODEL] [flags]",
        description=f"MODEL is a folder or a Hugging Face id (default {DEFAULT_MODEL}).",
        epilog="The flags of `vllm serve` work too: see --help=all, or --help=WORD to search them.",
        allow_abbrev=False,
    )
    settings.add_arguments(parser)
    guard_settings.add_arguments(parser)
    return parser


def read_flags(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[Settings, GuardSettings, list[str]]:
    """Galley's settings, and the words that are left for vLLM."""
    in_file, _ = parser.parse_known_args(_config_words(words))
    ours, theirs = parser.parse_known_args(words, in_file)
    return Settings.from_args(ours), GuardSettings.from_args(ours), theirs


def main(words: list[str]) -> int:
    try:
        topic = next((word[7:] for word in words if word.startswith("--help=")), None)
        if topic is not None:
            _require_engine()
            from galley.server.engine.arguments import show_help

            show_help(topic)
        parser = make_parser()
        own, guards, theirs = read_flags(parser, words)
        _require_engine()
    except StartupError as error:
        return _fail(str(error), "text")
    with tempfile.TemporaryDirectory(prefix="galley-") as scratch:
        return supervisor.supervise(lambda: _run(theirs, parser, own, guards, Path(scratch)))


def _run(
    words: list[str],
    parser: argparse.ArgumentParser,
    own: Settings,
    guards: GuardSettings,
    scratch: Path,
) -> int:
    process.set_environment(own, scratch)
    os.environ.update(guards.limits.engine_environment())
    process.configure_logs(own)
    from galley.server.engine import failures

    failures.begin(scratch)
    try:
        if own.headless:
            return _run_headless(words, parser, own)
        return _run_frontend(words, parser, own, guards)
    except Exception as error:
        return _fail(failures.explain(error), own.log_format)


def _run_frontend(
    words: list[str], parser: argparse.ArgumentParser, own: Settings, guards: GuardSettings
) -> int:
    import uvloop

    from galley.server import listener

    sock = listener.listen(own, shared=(own.api_server_count or 1) > 1)
    from galley.server.frontend import Frontend
    from galley.server.head import Head

    frontend = Frontend(own, guards)
    for warning in frontend.guards.warnings():
        logging.getLogger("galley").warning(warning)
    return uvloop.run(frontend.run(sock, Head(words, parser, own, guards, sock)))


def _run_headless(words: list[str], parser: argparse.ArgumentParser, own: Settings) -> int:
    if own.api_server_count is not None:
        raise StartupError("A --headless node has no frontend. Remove --api-server-count there.")
    from galley.server.engine import failures, plan, start

    launch = plan.make_launch(words, parser, own)
    # Nothing tells a headless node when the load is over, so its workers log as usual.
    failures.end()
    logging.getLogger("galley").info("Headless, with the recipe %s", launch.recipe.name)
    return start.serve_headless(launch)


def _config_words(words: list[str]) -> list[str]:
    """vLLM's --config file as flags, since the port opens before vLLM is imported."""
    if any(word.startswith("--config=") for word in words):
        raise StartupError("vLLM does not read --config=FILE. Write --config FILE.")
    if "--config" not in words[:-1]:
        return []
    import yaml

    path = words[words.index("--config") + 1]
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot read --config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise StartupError(f"--config {path} must map flag names to values.")
    flags = []
    for name, value in values.items():
        if value is True:
            flags.append(f"--{name}")
        elif value is False and name in ("mtp", "kernels"):  # YAML reads `off` so
            flags += [f"--{name}", "off"]
        elif value is not False and value is not None:
            flags += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return flags


def _require_engine() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise StartupError(NO_ENGINE)


def _fail(paragraph: str, log_format: str) -> int:
    if log_format == "json":
        logging.getLogger("galley").error("Cannot start: %s", paragraph)
    else:
        print(f"\ngalley: cannot start. {paragraph}", file=sys.stderr)
    return 1
