"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Protocol

from galley.recipes.errors import RecipeError, closest

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Files(Protocol):
    def path(self, filename: str) -> Path | None: ...

    def names(self) -> list[str]: ...


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, filename: str) -> Path | None:
        path = self.root / filename
        return path if path.is_file() else None

    def names(self) -> list[str]:
        return os.listdir(self.root)


class Hub:
    """Asks the local cache first, which is quick and works offline."""

    def __init__(self, repo: str, revision: str | None, cache: str | None) -> None:
        from huggingface_hub import constants

        self.repo = repo
        self.revision = revision or "main"
        self.cache = Path(cache or constants.HF_HUB_CACHE).expanduser()
        self.root = self.cache / f"models--{repo.replace('/', '--')}"
        self.absent: set[str] = set()
        self.offline = False

    def path(self, filename: str) -> Path | None:
        # The cache's layout is documented; importing the hub's client to read it is slow.
        commit = self._commit()
        cached = self.root / "snapshots" / commit / filename
        if cached.is_file():
            return cached
        if self.offline or filename in self.absent:
            return None
        if (self.root / ".no_exist" / commit / filename).is_file():
            return None
        if (listed := self._cached_listing()) is not None and filename not in listed:
            return None
        return self._download(filename, commit)

    def names(self) -> list[str]:
        if (listed := self._cached_listing()) is not None:
            return listed
        from huggingface_hub import list_repo_files

        try:
            return list(list_repo_files(self.repo, revision=self._commit()))
        except Exception:  # Offline, in whichever way: the engine, too, sees only what is cached.
            return [path.name for path in (self.root / "snapshots" / self._commit()).glob("*")]

    def _cached_listing(self) -> list[str] | None:
        try:
            tree = json.loads((self.root / "trees" / f"{self._commit()}.json").read_bytes())
            return list(tree["files"]) if tree["format_version"] == 1 else None
        except (OSError, ValueError, KeyError):
            return None

    def _commit(self) -> str:
        ref = self.root / "refs" / self.revision
        return ref.read_text().strip() if ref.is_file() else self.revision

    def _download(self, filename: str, commit: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.repo, filename, revision=commit, cache_dir=self.cache))
        except errors.RemoteEntryNotFoundError:
            self.absent.add(filename)
            return None
        except errors.GatedRepoError:
            raise RecipeError(
                f"{self.repo} is a gated model. Accept its terms at "
                f"https://huggingface.co/{self.repo}, then set HF_TOKEN to a token of that account."
            ) from None
        except errors.RevisionNotFoundError:
            raise RecipeError(
                f"{self.repo} has no revision {self.revision!r}. Give a branch, a tag or a commit."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise self._unknown("the Hugging Face hub has no such model") from None
        except (OSError, errors.EntryNotFoundError) as error:
            cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if unreachable and (self.root / "snapshots" / commit).is_dir():
                self.offline = True  # The engine, too, will see only what is cached.
                return None
            if status in (401, 403, 404):
                raise self._unknown(f"the Hugging Face hub refuses it ({status})") from None
            reason = "the hub cannot be reached" if unreachable else " ".join(str(error).split())
            raise RecipeError(
                f"Cannot fetch {filename} of {self.repo} into {self.cache}: {reason}. Check the "
                "network and HF_HUB_OFFLINE, or give the folder of a downloaded model."
            ) from None

    def _unknown(self, reason: str) -> RecipeError:
        folders = self.cache.glob("models--*/snapshots")
        known = [f.parent.name.removeprefix("models--").replace("--", "/") for f in folders]
        names = {name.lower(): name for name in known if name != self.repo}
        guess = closest(self.repo, names)
        return RecipeError(
            f"Cannot find the model {self.repo!r}: it is not a folder, and {reason}. "
            + (f"Did you mean {names[guess]}? " if guess else "Check the spelling. ")
            + "A private model needs HF_TOKEN."
        )


def locate(model: str, revision: str | None, cache: str | None) -> Files:
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return Folder(path)
    if os.path.isfile(path):
        raise RecipeError(f"{model} is a file. Give the folder that holds the model's config.json.")
    if not HUB_ID.fullmatch(model) or len(model) > 200:
        raise RecipeError(
            f"Cannot find the model {model!r}: there is no such folder, and a Hugging Face id "
            "has the form OWNER/NAME."
        )
    try:
        return Hub(model, revision, cache)
    except ImportError:
        raise RecipeError(
            f"{model!r} is not a folder, and reading it from the hub needs huggingface-hub: "
            "pip install huggingface-hub"
        ) from None
