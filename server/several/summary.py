"""What the operator reads once every model has loaded."""

from typing import Any

from galley.server.core.settings import Settings
from galley.server.guards.settings import GuardSettings
from galley.server.runtime.startup_log import curl, server_url
from galley.server.several.choice import KINDS
from galley.server.several.member import Member


def summary(
    members: list[Member], settings: Settings, guards: GuardSettings, address: Any, store: str
) -> str:
    url = server_url(settings, address)
    command = curl(settings, keyed=bool(guards.api_keys or guards.api_key_file))
    lines = [
        f"URL:     {url}/v1" + (f" on {settings.uds}" if settings.uds else ""),
        *(f"Model:   {member.name}, {_described(member)}" for member in members),
        f"Recipes: {url}/v1/recipe",
        f"Store:   {store}",
        f"Try it:  {' '.join(command)} {url}/v1/models",
    ]
    return "\n".join(lines)


def _described(member: Member) -> str:
    return f"{KINDS[member.facts.tasks[0]]}, {member.facts.cards[0]['max_model_len']:,} tokens"
