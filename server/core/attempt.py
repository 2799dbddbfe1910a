"""One attempt to start the server. Some settings can be changed only in a new process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from galley.server.core.errors import StartupError


@dataclass
class Attempt:
    # The variables that `galley serve` was started with. They override the recipe's.
    inherited: dict[str, str]
    # The recipe's variables. vLLM, torch and the hub's client read theirs as they are imported.
    environment: dict[str, str] = field(default_factory=dict)
    # Whether those come from the resolved recipe, or only from the top of the operator's file.
    resolved: bool = False
    # The flags, of `mtp` and `drafts`, that are on by default and that a failed start gives up.
    optional: tuple[str, ...] = ()
    # Whether other machines depend on them too.
    shared: bool = False
    # Those that the previous attempt gave up, with the cause of its failure.
    given_up: dict[str, str] = field(default_factory=dict)

    def begin(self) -> None:
        for name in os.environ.keys() - self.inherited.keys():
            del os.environ[name]
        os.environ.update(self.wanted(self.environment))

    def wanted(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {name: text for name, text in environment.items() if name not in self.inherited}


class StartAgain(Exception):
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt


# None where the server runs inside another program, with no supervisor to start it again.
current: Attempt | None = None


def use_environment(environment: Mapping[str, str]) -> set[str]:
    """Apply a resolved recipe's variables. Returns the names that the operator has set."""
    attempt = current or Attempt(dict(os.environ))
    wanted = attempt.wanted(environment)
    if current is None:
        os.environ.update(wanted)
    elif wanted != attempt.wanted(attempt.environment):
        if attempt.resolved:
            raise StartupError(
                "The recipe's `environment` changes which of its variants applies. Move the "
                "variables that choose the checkpoint to the top of the file."
            )
        raise StartAgain(replace(attempt, environment=wanted, resolved=True))
    return environment.keys() - wanted.keys()


def set_optional(flags: tuple[str, ...], *, shared: bool = False) -> None:
    if current is not None:
        current.optional, current.shared = flags, shared


def failure_with(flag: str) -> str | None:
    """Why `flag` must stay off in this attempt."""
    cause = current.given_up.get(flag) if current else None
    return cause and f"the start with it failed: {cause}"
