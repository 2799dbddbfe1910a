"""The `galley` command. It imports only the subcommand that was asked for, to start quickly."""

import argparse
import importlib
import multiprocessing
import sys

from galley import __version__

COMMANDS = {
    "serve": "serve a model over OpenAI's and Anthropic's APIs",
    "recipe": "show how a model would be served, and where each value comes from",
    "ocr": "turn documents into Markdown through a running server",
}


def main() -> None:
    words = sys.argv[1:]
    if not words or words[0] not in COMMANDS:
        _explain(words)
    name = words[0]
    command = importlib.import_module(f"galley.server.commands.{name}")
    if name == "serve":
        sys.exit(command.main(words[1:]))
    parser = argparse.ArgumentParser(prog=f"galley {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    sys.exit(command.run(parser.parse_args(words[1:])))


def _explain(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="galley", description="Serve open models the way their makers meant."
    )
    parser.add_argument("--version", action="version", version=f"galley {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(words or ["--help"])
    parser.error("name the command first")


if __name__ == "__main__":
    main()
elif multiprocessing.current_process().name != "MainProcess":
    # A spawned process imports this module first. vLLM logs on import, before it sets up its log.
    from galley.server import logs

    logs.inherit()
