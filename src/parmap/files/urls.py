"""Which parts of a URL say what it names, and which are secrets that stay out of messages, logs and keys."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

# fsspec chains URLs, as in zip://a.csv::https://host/b.zip. An IPv6 address has "::" too.
_BETWEEN_HOPS = re.compile(r"::(?=[A-Za-z][\w+.-]*(?:://|::))")
# A password may hold "/" or "?" unescaped, which shows in that no port follows the colon.
_USER = re.compile(r"(?<=://)(?:[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?)")
# In ann:12/x@host/a it does not show, and nas:8080/repo@main/a has the same form. So that part is masked in both.
_PERHAPS_USER = re.compile(
    r"(?<=://)(?!localhost:|[\d.]+:)[^/?#:\[]*:\d*[/?#]"
    r"(?![^@]*=[^@=])[^@]*@(?:[^/?#]*@)?"  # With name=value, it is a query or a partition's folder.
    r"(?=(?:[A-Za-z\[]|(?:\d+\.){3})[^/?#]*/)"
)
# The parameters of a signature, by the one that shows who signed: S3 and Google, CloudFront, Azure.
_SIGNATURES = {
    "x-amz-signature": r"x-amz-(algorithm|credential|date|expires|signedheaders|signature|security-token)",
    "x-goog-signature": r"x-goog-(algorithm|credential|date|expires|signedheaders|signature)",
    "signature": r"signature|expires|policy|key-pair-id|(aws|oss)accesskeyid|googleaccessid|x-amz-security-token",
    "sig": r"sig|s[vetpris]|spr|sip|srt|sdd|ses|sk(oid|tid|[tesv])|s[au]oid|scid",
}
# What other servers call their tokens. Such a parameter could also select the content.
_TOKEN = re.compile(
    r"(?!.*(page|next|continuation))(.*token_*|.*signature|.*secret|.*password|(api|access|auth)[-_]?key"
    r"|sig|sign|hmac|jwt|nonce|auth|authorization|exp|expires?|expiry|expires[-_]?(at|in))"
)
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|cookie|credential|connection_string", re.IGNORECASE)
_URL_OR_QUERY = re.compile(r"\w+://[^\s'\"]+|(?<=\S)\?[^\s'\"]*=[^\s'\"]*")
_LIBRARY_LOGGERS = (
    *("urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry"),
    *("fsspec", "fsspec.http", "fsspec.cached", "fsspec.caching", "fsspec.local", "tar"),
)
_in_use: ContextVar[tuple[str, Mapping[str, Any]] | None] = ContextVar("parmap_url", default=None)


def is_url(location: str) -> bool:
    # One letter before the colon is a drive, as in C://data.
    return "://" in location and not location.startswith("/") and location[1:2] != ":"


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def public_name(location: str) -> str:
    """Leave out each password and each query, which may be a signature."""
    if not is_url(location):
        return location
    hops = (_PERHAPS_USER.sub("***@", _USER.sub("", hop, count=1), count=1) for hop in _BETWEEN_HOPS.split(location))
    # Outside HTTP, "?" is also a wildcard.
    return "::".join(
        re.sub(r"\?.*|#.*=.*" if is_http(hop) else r"\?[\w-]+=.*", "", hop, flags=re.DOTALL) for hop in hops
    )


def released_name(location: str) -> str:
    """What keys and states of release 0.1 digested. It leaves the secrets of a chained URL in, so never show it."""
    if not is_url(location):
        return location
    scheme, _, rest = location.partition("://")
    host, slash, path = (rest.partition("?")[0] if is_http(location) else rest).partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def without_signature(location: str) -> str:
    """Leave out the parameters that grant access and get renewed. Those that select content stay."""
    if not is_url(location):
        return location
    hops = []
    for hop in _BETWEEN_HOPS.split(location):
        start, _, query = hop.partition("?")
        pairs = _unsigned(query)
        kept = "&".join(pair for pair in pairs if not _TOKEN.fullmatch(_name(pair)))
        hops.append(hop if kept == query or not is_http(hop) else f"{start}?{kept}".removesuffix("?"))
    return "::".join(hops)


def has_token(url: str) -> bool:
    """Tell whether `without_signature` drops a parameter that only its name shows to be a token."""
    return any(_TOKEN.fullmatch(_name(pair)) for pair in _unsigned(url.partition("?")[2]))


def _unsigned(query: str) -> list[str]:
    """Return the parameters that are no part of a cloud's signature. A lone "sig" shows no such signature."""
    pairs = query.split("&")
    for mark, members in _SIGNATURES.items():
        signing = [pair for pair in pairs if re.fullmatch(members, _name(pair))]
        if mark in map(_name, signing) and len(signing) > 2:
            pairs = [pair for pair in pairs if pair not in signing]
    return pairs


def _name(pair: str) -> str:
    return unquote(pair.partition("=")[0]).lower()


def redact(text: str, url: str, storage_options: Mapping[str, Any]) -> str:
    """Take the secrets out of what a library or a server said about a URL."""
    text = text.replace(url, public_name(url))
    text = _URL_OR_QUERY.sub(lambda match: public_name(match[0]) if is_url(match[0]) else "", text)
    secrets = [*_option_secrets(storage_options)]
    for hop in _BETWEEN_HOPS.split(url):
        if user := _USER.search(hop) or _PERHAPS_USER.search(hop):
            password = user[0][:-1].split(":", 1)[-1]
            # A library takes the part before the slash for a port, and the rest for a path.
            secrets += [password, unquote(password), *re.split(r"[/?#]", password, maxsplit=1)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


def _option_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _option_secrets(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(str(name)):
            yield from value.split()[-1:]


@contextmanager
def keeping_secrets(url: str, storage_options: Mapping[str, Any]) -> Iterator[None]:
    """Keep a URL's secrets out of what libraries log meanwhile, and out of any error and the chain behind it."""
    for name in _LIBRARY_LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)
    token = _in_use.set((url, storage_options))
    try:
        yield
    except Exception as error:
        if public_name(url) == url and not any(_option_secrets(storage_options)) and "?" not in str(error):
            raise
        text = redact(str(error), url, storage_options)
        # A library's own class may make its message from fields that hold the URL.
        plain = next(cls for cls in type(error).__mro__ if cls.__module__.startswith(("builtins", "parmap.")))
        safe = error if text == str(error) else plain(text)
        try:
            raise safe from None
        finally:
            safe.__context__ = None
    finally:
        _in_use.reset(token)


def _redact_record(record: logging.LogRecord) -> bool:
    if in_use := _in_use.get():
        record.msg, record.args, record.exc_info = redact(record.getMessage(), *in_use), (), None
    return True
