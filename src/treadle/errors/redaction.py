"""Text on its way to a console, an error, a file or a tracker: with no secret, and harmless.

It imports nothing of Treadle's, since errors and addresses are built on it.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

_SCHEME = r"[a-zA-Z][\w+.-]{1,30}"
# The `::` between the links of an fsspec chain, and not one in a password or an IPv6 address.
_LINKS = re.compile(rf"(::(?=(?:\w{{1,30}}::){{0,8}}{_SCHEME}://))")
_WHOLE_ADDRESS = re.compile(rf"(\w+::)*{_SCHEME}://.*")
# In prose an address ends at a space, unless only a password can explain the colon before it.
# `Path` leaves one slash of the two.
_ADDRESS = re.compile(
    rf"{_SCHEME}:/(?:/[^\s/:?\[]*:(?![\d:]|\s)(?:(?!://)[^@\n]){{0,100}}@)?"
    rf"(?:(?!(?:::|[,'\"]){_SCHEME}://)\S)+"
)
_PUNCTUATION = "'\"`.,:;)]}>"
_MACHINE_AND_PORT = re.compile(r"(\[[\da-fA-F:.]+\](:\d+)?|(localhost|\d+(\.\d+){3}):\d+)[/?]")
_CREDENTIAL = (
    r"[\w.-]{0,40}(?:token|sig|signature|key|secret|pass|passw(?:or)?d|pwd|auth|authorization"
    r"|credentials?|jwt|sas|session|ticket|hmac|code)(?:id|[_.-][\w.-]{0,40})?="
)
# Not every `token`: a tokenizer's `pad_token` is an ordinary setting.
_SECRET = (
    r"password|passwd|secret|(?:api|access|secret|private|account)[_-]?key"
    r"|(?:hf|hub|auth|access|api|bearer|github|refresh|sas|secret|session|tracking)[_-]?token"
)
_SECRET_NAME = re.compile(rf"(?:{_SECRET}|(?:^|\.)(?:token|authorization))$", re.IGNORECASE)
# HTTP clients quote a request's path and headers without the host, and a database's connection
# string has no scheme.
_LOOSE = re.compile(
    rf"([?&]{_CREDENTIAL}|(?:{_SECRET}|;pwd|;token)=['\"]?(?!None\b|[.,`]+(?:\s|$))"
    # As Python prints a dict of settings, and the arguments of a command.
    rf"|(?:(?:{_SECRET})['\"]: ?|--[\w-]{{0,40}}?(?:{_SECRET}|(?<=--)token)['\"], )['\"]"
    r"|authorization\W{1,5}(?:bearer|basic) )[^\s&;'\")]+",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"[a-zA-Z\d]{20,}")
# Controls, marks that reorder or hide text, and halves of surrogate pairs. The joiners that
# Persian and emoji need are left alone.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff\ud800-\udfff]"
)


def printable(text: str) -> str:
    """`text` on one line, with all that could steer a terminal or reorder the line spelt out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def clean(text: str) -> str:
    """A message as it may be shown. It keeps its line breaks and tabs."""
    return re.sub(r"[^\n\t]+", lambda part: printable(part[0]), redacted(text))


def clean_line(text: str) -> str:
    return printable(redacted(text))


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without the credentials of any address in it.

    A library's message may quote them in pieces, so pass the `secrets` that it was given.
    """
    pieces = {piece for each in secrets for piece in (each, *re.split("[:/@?#]", each)) if piece}
    spellings = pieces | {*map(unquote, pieces), *(quote(p, errors="replace") for p in pieces)}
    spellings |= {repr(piece)[1:-1] for piece in pieces}
    for piece in sorted(spellings, key=len, reverse=True):
        # A short piece is also a part of ordinary words.
        pattern = re.escape(piece) if len(piece) > 3 else rf"(?<!\w){re.escape(piece)}(?!\w)"
        text = re.sub(pattern, MASK, text)
    return _LOOSE.sub(rf"\1{MASK}", _ADDRESS.sub(_in_prose, text))


def redacted_setting(name: str, value: Any) -> Any:
    """A plain value as it may be stored. A renewed secret gives the same result as the old one."""
    if isinstance(value, Mapping):
        return {key: redacted_setting(str(key), item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redacted_setting(name, item) for item in value)
    if is_secret(name, value):
        return MASK
    if not isinstance(value, str):
        return value
    return redacted(_each_link(value, _masked) if _WHOLE_ADDRESS.fullmatch(value) else value)


def is_secret(name: str, value: Any) -> bool:
    """Whether a setting is a secret as a whole: by its name or, if that may be either, its look."""
    if not isinstance(value, str) or not value:
        # YAML reads a password of digits as a number.
        return type(value) is int and name.lower().endswith("password")
    if name.lower().endswith(("token", "key")) and " " not in value:
        runs = _RANDOM.findall(value)
        if any(len(re.findall(r"\d+", run)) > 1 for run in runs):
            return True
    return _SECRET_NAME.search(name) is not None


def redact_error(error: BaseException | None) -> None:
    """Take the credentials out of an error, its notes, and all the errors that led to it."""
    waiting, seen = [error], set()
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        # An error of any class may come here, and none may fail on its way out.
        with contextlib.suppress(Exception):
            _redact_one(each)
        inner = (*each.args, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()))
        waiting += [each.__cause__, each.__context__]
        waiting += [item for item in inner if isinstance(item, BaseException)]


def _redact_one(error: BaseException) -> None:
    if notes := getattr(error, "__notes__", None):
        notes[:] = map(clean, notes)
    if _shows_secret(repr(error)) or _shows_secret(str(error)):
        error.args = _without_secrets(error.args)
    # Some classes make their text from attributes. The others stay, for whoever catches it.
    for name in ("strerror", "filename", "filename2", *vars(error)):
        if not _shows_secret(before := str(error)):
            return
        value = getattr(error, name, None)
        if (changed := _without_secrets(value)) is not value:
            setattr(error, name, changed)
            with contextlib.suppress(Exception):
                if str(error) != before:
                    continue
            setattr(error, name, value)


def _shows_secret(text: str) -> bool:
    return redacted(text) != text


def _without_secrets(value: Any) -> Any:
    """`value` itself if it shows none. Containers keep their shape, and all else becomes text."""
    if isinstance(value, BaseException) or not _shows_secret(str(value)):
        return value
    if isinstance(value, Mapping):
        return dict(map(_without_secrets, value.items()))
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(_without_secrets, value))
    return redacted(str(value))


def without_credentials(url: str) -> str:
    """An address without its login and its query."""
    return _each_link(url, lambda start, login, place, query: start + place)


def secrets_of(url: str) -> list[str]:
    """An address's logins, and the values in its queries."""
    found = []
    for link in _LINKS.split(url)[::2]:
        _, login, _, query = _parts(link)
        found += [login, *(pair.split("=", 1)[-1] for pair in query.split("&"))]
    return [each for each in found if each]


def names_a_credential(query: str) -> bool:
    return re.search(f"(^|&){_CREDENTIAL}", query, re.IGNORECASE) is not None


def _in_prose(found: re.Match[str]) -> str:
    address = found[0].rstrip(_PUNCTUATION + "?")
    return _each_link(address, _masked) + found[0][len(address) :]


def _masked(start: str, login: str, place: str, query: str) -> str:
    # All of the query, since a signature's dates change with it.
    # Short words in lower case are a name, or the rest of a pattern such as `part-??-of-64.tar`.
    long = re.findall(r"[^&=]{20,}", query)
    if names_a_credential(query) or any(re.search(r"[A-Z]|[a-z\d]{12}", each) for each in long):
        query = MASK
    hidden = f"{MASK}@" if login and not place.startswith(MASK) else ""
    return start + hidden + place + (f"?{query}" if query else "")


def _each_link(url: str, join: Callable[[str, str, str, str], str]) -> str:
    links = _LINKS.split(url)
    links[::2] = (join(*_parts(link)) for link in links[::2])
    return "".join(links)


def _parts(link: str) -> tuple[str, str, str, str]:
    """The scheme with its slashes, the login, the host with the path, and the query.

    A password may hold any character, so a login reaches to the last `@`. Where that could also be
    a part of the path or the query, the place starts with a mask, and so names no other place.
    """
    if (scheme := re.match(r".*?://?", link)) is None:
        return link, "", "", ""
    start, rest = scheme[0], link[scheme.end() :]
    login, _, place = rest.rpartition("@")
    authority = re.split("[/?]", login)[0]
    if ":" not in authority or _MACHINE_AND_PORT.match(rest):
        # Alone before the host, a name is a token for HTTP, and a container for Azure.
        is_token = re.search(r"https?://$", start) and re.match(r"[^/?]*@", rest)
        login, place = (is_token[0][:-1], rest[is_token.end() :]) if is_token else ("", rest)
    elif re.search(r"\?[\w.-]+=", login.partition("/")[2]):
        return start, rest, MASK, ""
    elif authority != login and re.search(r"@|^[^:]*:\d+$", authority):
        place = f"{MASK}@{place}"
    place, _, query = place.partition("?")
    return start, login, place, query
