"""The addresses of stores: their absolute form, and keeping credentials out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote

from diskreplay.errors import UsageError

# A password pasted as it is may hold slashes. Where hosts have ports, digits alone are one.
_LOGIN = re.compile(r"[^/@]*:(?![0-9]+/)[^@]*@(?:[^/]*@)?|[^/]*@")
_BUCKET_LOGIN = re.compile(r"(?!arn:aws)[^/@]*:[^@]*@(?:[^/]*@)?|[^/]*@")
_AZURE_LOGIN = re.compile(r"[^/@]*:[^@]*@")  # Its addresses start with container@account.
_LOGINS = dict.fromkeys(["s3", "s3a"], _BUCKET_LOGIN)
_LOGINS |= dict.fromkeys(["az", "abfs", "abfss"], _AZURE_LOGIN)
# Between the hops of one of fsspec's chains, and not within a password or an IPv6 address.
_HOP_END = re.compile(r"::(?![^/]*[@\]])")
_LOGIN_IN_TEXT = re.compile(r"(?<=://)[^/\s]*@")
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|sig|cookie|connection", re.I)
_SECRET_VARIABLES = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
_SECRET_VARIABLES += [
    f"AZURE_STORAGE_{name}"
    for name in ("ACCOUNT_KEY", "CONNECTION_STRING", "SAS_TOKEN", "CLIENT_SECRET")
]
_AWS_KEY_ID = re.compile(r"\bA[KS]IA[0-9A-Z]{16}\b")
_MANGLED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|https?|memory):/")
_SHORTEST_SECRET = 4  # Hiding a shorter one would garble every message, and protect nothing.


class Address(NamedTuple):
    """One URL, taken apart. `login` is what comes before "@"."""

    scheme: str
    login: str
    location: str
    query: str

    @classmethod
    def of(cls, url: str) -> "Address":
        scheme, _, rest = url.partition("://")
        match = _LOGINS.get(scheme, _LOGIN).match(rest)
        login = match[0] if match else ""
        location, _, query = rest.removeprefix(login).partition("?")
        return cls(scheme, login.removesuffix("@"), location.rstrip("/"), query)

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.location}"


def absolute_url(url: Any) -> str:
    """The address of a store, in a form that stays true when the working folder changes."""
    try:
        text = os.fsdecode(url)
    except TypeError:
        text = ""
    if not text or "\0" in text:
        raise UsageError(f"a store's address is a path or a URL, not {shown_url(repr(url))}")
    text = text.removeprefix("file://").removeprefix("local://")
    if "://" in text:
        scheme, _, rest = text.partition("://")
        return f"{scheme}://{rest.rstrip('/')}"
    if mangled := _MANGLED_URL.match(text):
        scheme = mangled[1]
        raise UsageError(
            f"an address that starts with {scheme}:/ lacks a slash, which pathlib drops; give "
            f"{scheme}://... as text, or ./{scheme}:/... for a local folder"
        )
    return os.path.abspath(os.path.expanduser(text))


def shown_url(url: str) -> str:
    """A path or URL without its credentials."""
    if "://" not in url:
        return url
    return "::".join(repr(Address.of(hop)) if "://" in hop else hop for hop in _HOP_END.split(url))


def is_secret_name(name: object) -> bool:
    """Whether an option of this name may be a credential."""
    return bool(_SECRET_NAME.search(str(name)))


class Secrets:
    """Whatever in a URL, its options or the environment may be a credential."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        found = {*_in_url(url), *_in_options(options, False)}
        found.update(os.environ.get(name, "") for name in _SECRET_VARIABLES)
        forms = {form for text in found for form in (text, unquote(text), quote(text, safe=""))}
        self._texts = sorted((f for f in forms if len(f) >= _SHORTEST_SECRET), key=len)[::-1]

    def hide(self, message: str) -> str:
        for text in self._texts:
            message = message.replace(text, "***")
        return _AWS_KEY_ID.sub("***", _LOGIN_IN_TEXT.sub("", message))


def _in_url(url: str) -> Iterator[str]:
    for address in (Address.of(hop) for hop in _HOP_END.split(url) if "://" in hop):
        yield from (address.query, *address.login.split(":", 1))
        yield from (value for name, value in parse_qsl(address.query) if is_secret_name(name))


def _in_options(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _in_options(inner, is_secret or is_secret_name(name))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _in_options(inner, is_secret)
    elif isinstance(value, str | bytes):
        yield from [os.fsdecode(value)] if is_secret else _in_url(os.fsdecode(value))
