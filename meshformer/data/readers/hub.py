"""What to tell a user when the Hugging Face hub gives no file."""

import contextlib
from collections.abc import Iterator

from meshformer.config.errors import MeshformerError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@contextlib.contextmanager
def naming_hub_failures(subject: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # The hub's HTTP library, and its errors, vary by release.
        causes = error, error.__cause__
        reason = str(error).strip().partition("\n")[0]
        advice = "Check the name and the connection, or give the path of a copy"
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            advice = f"It is gated: accept its terms on its page there, and then {_LOG_IN}"
        elif any(isinstance(cause, errors.RepositoryNotFoundError) for cause in causes):
            advice = f"Check the name. If it is private, {_LOG_IN}"
        raise MeshformerError(
            f"{subject} cannot be fetched from the Hugging Face hub ({reason}). {advice}."
        ) from error
