"""One GET through urllib3, with retries, redirects and credentials.

Unlike fsspec's client, urllib3 needs no event loop and no thread, so forking is safe.
"""

import glob
import netrc
import os
import re
import socket
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urljoin
from urllib.request import Request, getproxies, proxy_bypass

import urllib3
from urllib3 import exceptions
from urllib3.util import Url, parse_url

from parmap.alerts import warn
from parmap.files import remote
from parmap.files.hub_urls import authorization, is_resolve_url
from parmap.files.remote import UnreachableError
from parmap.files.urls import is_http, keeping_secrets, public_name, without_signature

TIMEOUT = urllib3.Timeout(connect=15, read=60)
COMMIT_HEADER = "X-Repo-Commit"
"""The Hub names the commit only in its redirect, so `get` copies that to the last answer."""
_PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_MOST_REDIRECTS = 10
# The standard library would refuse these too, but quote the value.
_NOT_IN_A_HEADER = re.compile(r"[\r\n]|[^\0-\xff]")
# Any other header of the user's may be a credential, such as X-Api-Key.
_FOR_ANY_HOST = {"accept", "accept-language", "user-agent"}
_COOKIES = DefaultCookiePolicy(strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain)


class _Retry(urllib3.Retry):
    """Waits as a broken download does. urllib3's own jitter would draw from the user's random generator."""

    name = ""

    def new(self, **changes: Any) -> Self:
        retry = super().new(**changes)
        retry.name = self.name
        return retry

    def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
        error, asked = self.history[-1].error, 0 if response is None else asked_wait(response.headers)
        # A wrong host name or certificate is far more often a mistake than an outage.
        mistake = isinstance(error and error.__cause__, socket.gaierror) or "CERTIFICATE_VERIFY_FAILED" in str(error)
        cause = _answer(response) if response is not None else f"{type(error).__name__}: {error}"
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            cause += ". If the server has a private certificate authority, name that in REQUESTS_CA_BUNDLE"
        remote.wait_to_retry(self.name, cause, len(self.history), tries=4 if mistake else None, asked=asked)


def asked_wait(headers: Mapping[str, str]) -> float:
    """Return the seconds of Retry-After, or those until a used-up quota is renewed, as in `"api";r=0;t=55`."""
    quotas = [dict(re.findall(r"(\w+)\s*=\s*(\d+)", quota)) for quota in headers.get("RateLimit", "").split(",")]
    # The seconds are rounded down.
    waits = [float(quota["t"]) + 1 for quota in quotas if quota.get("r") == "0" and "t" in quota]
    with suppress(exceptions.InvalidHeader):
        waits.append(urllib3.Retry().parse_retry_after(headers.get("Retry-After", "")))
    return max(waits, default=0)


def get(url: str, storage_options: Mapping[str, Any], byte_range: str | None) -> urllib3.BaseHTTPResponse:
    """Return an answer of 200, 206 or 416, whose body is still to be read."""
    name = public_name(url)
    with keeping_secrets(url, storage_options):
        try:
            response = _follow_redirects(url, storage_options, byte_range)
        except exceptions.LocationValueError:
            raise UnreachableError(f'{name} is not a valid URL. In a password, write "/" as %2F, "?" as %3F.') from None
        except exceptions.HTTPError as error:
            raise UnreachableError(f"{name} could not be read: {error}") from None
    if response.status in (200, 206, 416):
        return response
    close(response)
    if response.status in (404, 410):
        raise FileNotFoundError(f"Unable to find {name!r}: {_answer(response)}")
    if response.status in (401, 403) and is_resolve_url(url, storage_options):
        raise PermissionError(
            f"{name} is private or gated, or does not exist: {_answer(response)}. Run `hf auth login`, or give "
            "load_dataset a token= that has access."
        )
    if response.status in (401, 403):
        raise PermissionError(
            f"{name} needs credentials, or its signature has expired: {_answer(response)}. Put them in ~/.netrc, or "
            'give load_dataset storage_options={"headers": {"Authorization": ...}}.'
        )
    raise UnreachableError(f"{name} could not be read: {_answer(response)}")


def close(response: urllib3.BaseHTTPResponse) -> None:
    """Keep the connection for the next request if the body was read to its end."""
    if getattr(response, "length_remaining", None) == 0:
        response.drain_conn()
    response.close()
    response.release_conn()


def warn_of_unused(storage_options: Mapping[str, Any]) -> None:
    """Name the options that have no effect on HTTP, but for those that are meant for another file system."""
    from fsspec.registry import known_implementations

    used = {"headers", "client_kwargs", "check_version", *known_implementations}
    unused = [repr(name) for name in storage_options if name not in used]
    unused += [f"{name!r} in 'client_kwargs'" for name in storage_options.get("client_kwargs", {}) if name != "headers"]
    if unused:
        warn(
            f"storage_options has {', '.join(unused)}, which parmap does not use for HTTP. It uses 'headers' and "
            "'check_version', and reads proxies and certificates from https_proxy and REQUESTS_CA_BUNDLE."
        )


def _answer(response: urllib3.BaseHTTPResponse) -> str:
    return f"the server answered {response.status} {response.reason}"


def _follow_redirects(url: str, storage_options: Mapping[str, Any], byte_range: str | None) -> urllib3.BaseHTTPResponse:
    """urllib3 would keep no cookie, keep the first host's proxy, and send most of the user's headers anywhere."""
    # It is `sleep` that gives up, since it can name the file.
    retry = _Retry(total=None, status_forcelist=_PASSING_STATUSES)
    retry.name = public_name(url)
    given = {**storage_options.get("client_kwargs", {}).get("headers", {}), **storage_options.get("headers", {})}
    if broken := [header for header, value in given.items() if _NOT_IN_A_HEADER.search(_as_text(value))]:
        raise ValueError(f"The header {broken[0]!r} holds a line break or a letter beyond Latin-1. Mend its value.")
    given = authorization(url, storage_options) | given
    first, commit = parse_url(url), None
    # A jar alone would give a cookie to every port of a host.
    jars: dict[int | None, CookieJar] = defaultdict(lambda: CookieJar(_COOKIES))
    for _ in range(_MOST_REDIRECTS + 1):
        target = parse_url(url)
        trusted = _is_same_server(first, target)
        # Offsets count the bytes of the file itself, so the server should not compress it on the way.
        headers = urllib3.HTTPHeaderDict({"Accept-Encoding": "identity", "User-Agent": "parmap"})
        if login := target.auth or (trusted and first.auth):
            headers.update(urllib3.make_headers(basic_auth=_as_login(login)))
        elif without_signature(url) == url and (login := _netrc_login(target.host or "")):
            headers.update(urllib3.make_headers(basic_auth=login))
        headers.update({key: value for key, value in given.items() if trusted or key.lower() in _FOR_ANY_HOST})
        headers.update({"Range": byte_range} if byte_range else {})
        request = Request(target._replace(auth=None).url)
        if target.port in jars:
            jars[target.port].add_cookie_header(request)
        if cookies := request.get_header("Cookie"):
            headers["Cookie"] = "; ".join([*headers.getlist("Cookie"), cookies])
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        response = _pool(os.getpid(), _proxy(target), bundle if target.scheme == "https" else None).urlopen(
            "GET",
            request.full_url,
            headers=headers,
            redirect=False,
            retries=retry,
            preload_content=False,
            decode_content=False,
        )
        commit = commit or response.headers.get(COMMIT_HEADER)
        if not (location := response.get_redirect_location()):
            response.headers[COMMIT_HEADER] = commit or ""
            return response
        jars[target.port].extract_cookies(response, request)  # type: ignore[arg-type]
        response.drain_conn()
        url = urljoin(request.full_url, location)
        if not is_http(url):
            raise UnreachableError(f"{retry.name} redirects to {public_name(url)}, which is not an HTTP URL.")
    raise UnreachableError(f"{retry.name} redirects more than {_MOST_REDIRECTS} times. It may need a login.")


def _as_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _is_same_server(first: Url, target: Url) -> bool:
    """A step from http to https keeps the credentials, and a step back does not."""
    usual = {"http": 80, "https": 443}
    before, after = ((url.scheme, url.port or usual[str(url.scheme)]) for url in (first, target))
    return first.host == target.host and (before == after or (before, after) == tuple(usual.items()))


def _as_login(user_and_password: str) -> str:
    user, _, password = user_and_password.partition(":")
    return f"{unquote(user)}:{unquote(password)}"


def _netrc_login(host: str) -> str | None:
    path = os.path.expanduser(os.environ.get("NETRC", "~/.netrc"))
    return _netrc_logins(path, os.stat(path).st_mtime_ns).get(host) if os.path.isfile(path) else None


@lru_cache(maxsize=1)
def _netrc_logins(path: str, version: int) -> dict[str, str]:
    """The entry "default" matches no host here, or each host that a column of URLs names would get its password."""
    try:
        hosts = netrc.netrc(path).hosts
    except (netrc.NetrcParseError, OSError, UnicodeError):
        # The parser's message quotes the file.
        warn(f"{path} cannot be read as a netrc file, so its passwords are not used.")
        return {}
    return {host.lower(): f"{user or account}:{password}" for host, (user, account, password) in hosts.items()}


def _proxy(target: Url) -> str | None:
    proxy = getproxies().get(str(target.scheme))
    if not proxy or target.host in ("localhost", "127.0.0.1", "[::1]") or proxy_bypass(str(target.host)):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _pool(pid: int, proxy: str | None, bundle: str | None) -> urllib3.PoolManager:
    """One pool for each process, because a forked child must not talk on its parent's connections."""
    settings: dict[str, Any] = {"maxsize": 16, "timeout": TIMEOUT, **(_authorities(bundle) if bundle else {})}
    if proxy is None:
        return urllib3.PoolManager(**settings)
    with suppress(exceptions.LocationValueError):
        address = parse_url(proxy)
        headers = urllib3.make_headers(proxy_basic_auth=address.auth and _as_login(address.auth))
        return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=headers, **settings)
    raise UnreachableError(
        f"http_proxy or https_proxy names {public_name(proxy)}, which is not a valid http:// or https:// URL. "
        'In a password, write "/" as %2F.'
    )


def _authorities(bundle: str) -> dict[str, str]:
    if os.path.isfile(bundle):
        return {"ca_certs": bundle}
    # OpenSSL finds a folder's certificates only by the names that `openssl rehash` gives them.
    if glob.glob("*.0", root_dir=bundle):
        return {"ca_cert_dir": bundle}
    if files := [file for suffix in ("pem", "crt") for file in Path(bundle).glob(f"*.{suffix}")]:
        return {"ca_cert_data": "\n".join(file.read_text("ascii", errors="ignore") for file in files)}
    raise UnreachableError(f"REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE names {bundle}, where there is no certificate.")
