"""Recognize a URL, split it, and remove its secrets."""

import re
from typing import NamedTuple

HTTP_PROTOCOLS = "http", "https"
REDACTED = "***"

_SCHEME = r"[A-Za-z][\w+.-]+"  # At least two characters, unlike a Windows drive.
_WRAPPERS = rf"(?:{_SCHEME}::)*"  # Such as "simplecache::".
_URL_START_PATTERN = re.compile(rf"(?P<wrappers>{_WRAPPERS})(?P<protocol>{_SCHEME})://")
# Before a URL or a local path, but not within a password, an IPv6 address or a query.
_NEXT_LINK_PATTERN = re.compile(rf"::(?={_WRAPPERS}{_SCHEME}://|[^@\]=]*\Z)")
# Outside HTTP, a question mark without a parameter name and value is a glob wildcard.
_QUERY_PATTERN = re.compile(r"\?[\w.%-]+=")
_HTTP_QUERY_PATTERN = re.compile(r"[?#]")
# A password may contain an unescaped "/" or "@", so it extends to the last "@".
_USER_INFO_PATTERN = re.compile(r"(?s)\A(?:[^/:]*:.*|[^/]*)@")
_HOST_AND_PORT_PATTERN = re.compile(r"[^/:@]*:\d+/")
_CONTAINER_PROTOCOLS = "abfs", "abfss", "az"  # They put the container's name before the "@".


class UrlParts(NamedTuple):
    """The concatenation of `start`, `path`, `query` and `target` is the URL."""

    protocol: str
    start: str  # Up to and including the first "://".
    path: str  # With any user information and host.
    query: str
    target: str  # In a chain, the rest: "::s3://bucket/a.zip" after "zip://a.csv".


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL_START_PATTERN.match(path) is not None


def split_url(url: str) -> UrlParts:
    start = _URL_START_PATTERN.match(url)
    assert start is not None
    link = _NEXT_LINK_PATTERN.split(url[start.end() :], maxsplit=1)[0]
    protocol = start["protocol"].lower()
    query = (_HTTP_QUERY_PATTERN if protocol in HTTP_PROTOCOLS else _QUERY_PATTERN).search(link)
    path = link[: query.start()] if query else link
    return UrlParts(protocol, start[0], path, link[len(path) :], url[start.end() + len(link) :])


def remove_user_info(path: str) -> str:
    """Take the `path` of `UrlParts`. After a host and a port, an "@" is part of a name."""
    return path if _HOST_AND_PORT_PATTERN.match(path) else _USER_INFO_PATTERN.sub("", path)


def redact_url(url: str) -> str:
    """Replace the user information and the query of each link of `url`."""
    protocol, start, path, query, target = split_url(url)
    if "@" in query and ":" in path.partition("/")[0]:  # The query may be part of a password.
        return f"{start}{REDACTED}"
    if protocol not in _CONTAINER_PROTOCOLS or ":" in path.partition("@")[0]:
        path = _USER_INFO_PATTERN.sub(f"{REDACTED}@", path)
    query = query and f"?{REDACTED}"
    if is_url(next_link := target.removeprefix("::")):
        target = f"::{redact_url(next_link)}"
    elif query:  # The "::" may be part of the query.
        target = ""
    return f"{start}{path}{query}{target}"


def redact_urls_in_text(text: str) -> str:
    return re.sub(rf"{_SCHEME}://[^\s'\"]+", lambda match: redact_url(match[0]), text)
