"""Keeps passwords and tokens out of messages and published names."""

import re

_USER_INFO = re.compile(r"(?<=\w):(/+)(?:[^\s/:@]+|[^\s/:@]*:\S*)@")
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\")]*")
# HTTP libraries quote a header that they refuse, as they do if a token ends in a line break.
_AUTHORIZATION = re.compile(r"(['\"](?:Bearer|Basic)) [^'\"]+")


def without_credentials(text: str) -> str:
    """The text without the user, password and signed query of a URL, or the token of a header."""
    return _AUTHORIZATION.sub(r"\1 ...", _QUERY.sub("", _USER_INFO.sub(r":\1", text)))


def reason_for(error: Exception) -> str:
    """The first line of a library's error, in a form that is safe to log."""
    first_line = str(error).strip().partition("\n")[0]
    return without_credentials(first_line).rstrip(".") or type(error).__name__
