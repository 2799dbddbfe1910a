"""Which model answers: the one that is named, or else the only one that can."""

from dataclasses import dataclass
from typing import Any

from galley.recipes.errors import shown
from galley.server.core.errors import ApiError, invalid
from galley.server.core.tasks import TASKS
from galley.server.ocr.intake import MISTRAL_MODELS
from galley.server.several.member import Member

KINDS = {task: kind for task, (kind, _) in TASKS.items()} | {"ocr": "an OCR model"}


@dataclass(frozen=True)
class Choice:
    members: list[Member]

    def named(self, name: Any) -> Member | None:
        having = (m for m in self.members if any(card["id"] == name for card in m.facts.cards))
        return next(having, None)

    def find(self, name: Any) -> Member:
        if not isinstance(name, str):
            raise invalid(f"model must be a string; got {shown(name)}.", param="model")
        if (member := self.named(name)) is None:
            message = f"The model {shown(name)} does not exist. This server has: {self._listing()}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return member

    def able(self, task: str | None) -> list[Member]:
        """An OCR model can chat and an embedding model can score, but only if no other does."""
        able = [m for m in self.members if task is None or task in m.facts.tasks]
        return [m for m in able if m.facts.tasks[0] == task] or able

    def for_task(self, name: Any, task: str | None, path: str) -> Member:
        able = self.able(task)
        if task == "ocr" and str(name).startswith(MISTRAL_MODELS) and not self.named(name):
            name, able = None, able[:1]
        member = None if name in (None, "") else self.find(name)
        if task is not None and not (task in member.facts.tasks if member else able):
            raise invalid(
                f"{path} needs {KINDS[task]}. This server has: {self._listing()}.",
                param="model",
                code="unsupported_model" if task == "ocr" else "wrong_model_kind",
            )
        return member or only(able, path, "in `model`")

    def _listing(self) -> str:
        kinds = (
            (card["id"], KINDS[m.facts.tasks[0]]) for m in self.members for card in m.facts.cards
        )
        return ", ".join(f"{name} ({kind})" for name, kind in kinds)


def only(able: list[Member], path: str, where: str) -> Member:
    if len(able) > 1:
        names = ", ".join(member.name for member in able)
        message = f"Several models can serve {path}. Name one {where}: {names}."
        raise invalid(message, param="model", code="missing_required_parameter")
    return able[0]


def any_of(members: list[Member]) -> Member:
    """For what each of them would answer alike."""
    return next((member for member in members if member.status == "ready"), members[0])
