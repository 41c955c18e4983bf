"""Names on the Hugging Face hub, downloads of a model's files, and messages for their failures."""

import contextlib
import errno
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshformer.errors import MeshformerError
from meshformer.io.credentials import reason_for

_QUIET_SECONDS = 1
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")


class HubError(MeshformerError):
    """The hub did not serve a file. `is_refusal` is false if it may just have been unreachable."""

    is_refusal = False


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits a name into `owner/model` and the branch, tag or commit after its `@`."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


@contextlib.contextmanager
def naming_hub_failures(subject: str) -> Iterator[None]:
    """Turns any failure of huggingface_hub into a `HubError` that names the way out."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # The hub's HTTP library, and its errors, vary by release.
        causes = error, error.__cause__
        advice = None
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            advice = f"It is gated: accept its terms on its page there, and then {_LOG_IN}"
        elif any(isinstance(cause, errors.RepositoryNotFoundError) for cause in causes):
            advice = f"Check the name. If it is private, {_LOG_IN}"
        elif any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
            advice = "What follows the @ must be one of its branches, tags or commits"
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "Free some space on the disk that downloads go to"
        failure = HubError(
            f"{subject} cannot be fetched from the Hugging Face hub ({reason_for(error)}). "
            f"{advice or 'Check the name and the connection, or give the path of a copy'}."
        )
        failure.is_refusal = advice is not None
        # The library's error may quote a mirror's password, or the signed address of a download.
        raise failure from None


def download_files(name: str, patterns: Sequence[str], subject: str) -> Path:
    """Downloads a model's files that match the patterns, and returns their cache folder.

    `subject` begins the message of a failure.
    """
    from huggingface_hub import snapshot_download, utils

    bars = contextlib.ExitStack()

    class LateBar(utils.tqdm):
        """Appears only for a slow download. The hub would draw bars even for cached files."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS, "leave": False})
            # Left to the garbage collector, a bar would erase a line of some later output.
            bars.callback(self.close)

        def refresh(self, *arguments: Any, **options: Any) -> None:
            if not self.disable and self.format_dict["elapsed"] >= _QUIET_SECONDS:
                super().refresh(*arguments, **options)

    repository, revision = split_revision(name)
    with naming_hub_failures(subject), bars:
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=[*patterns], tqdm_class=LateBar
        )
    return Path(folder)
