"""The templates in this folder, by name. A recipe says which one an architecture uses."""

from pathlib import Path

from galley.templates.probe import shows_system_message

FOLDER = Path(__file__).parent


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[!_]*.jinja"))


def load(name: str) -> str:
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def with_tools(template: str) -> str:
    """`template`, taught Hermes-style tool calls by a prelude that rewrites the conversation."""
    role = "system" if shows_system_message(template) else "user"
    return f"{{%- set galley_briefed_role = '{role}' %}}\n{load('_teach_tools')}{template}"
