"""The templates in this folder, by name. A recipe says which one an architecture uses."""

import re
from pathlib import Path

from galley.templates.probe import shows_system_message

FOLDER = Path(__file__).parent
# The engine takes a template as one text and has no loader, so includes are filled in here.
INCLUDE = re.compile(r"\{% include '(\w+)\.jinja' %\}\n")
CHECKPOINTS_OWN = "{% include checkpoint_template %}\n"


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[!_]*.jinja"))


def load(name: str) -> str:
    text = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    return INCLUDE.sub(lambda match: load(match[1]), text)


def with_tools(template: str) -> str:
    """`template`, taught Hermes-style tool calls by a prelude that rewrites the conversation."""
    role = "system" if shows_system_message(template) else "user"
    return f"{{%- set galley_briefed_role = '{role}' %}}\n{load('_teach_tools')}{template}"
