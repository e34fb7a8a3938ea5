"""Keeps the tests off the network, apart from loopback and the download of a model.

It sees what goes through Python's `socket` module, and not the sockets of compiled libraries.
"""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
from urllib.parse import urlsplit

_MAY_DOWNLOAD = "CATTO_TEST_MAY_DOWNLOAD"  # In the environment, so that child processes see it.
_HUB_DOMAINS = (".huggingface.co", ".hf.co")  # The Hub redirects to hosts of its own for files.
_HUB_ROUTES = ("HF_ENDPOINT", "HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")
_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")

_hub_addresses = set()


class NetworkRefused(RuntimeError):
    """Not an OSError, which clients would retry."""


@functools.cache
def install():
    sys.modules["gcsfs"] = None  # Given a gs:// path, it would ask a cloud's metadata server.
    sys.addaudithook(_audit)
    socket.getaddrinfo = noting_hub_addresses(socket.getaddrinfo)


@contextlib.contextmanager
def downloading():
    """Within this, the Hub may be reached."""
    before = os.environ.get(_MAY_DOWNLOAD, "")
    os.environ[_MAY_DOWNLOAD] = "1"
    try:
        yield
    finally:
        os.environ[_MAY_DOWNLOAD] = before


def is_allowed(host):
    host = _name(host)
    if host in ("", "localhost"):
        return True
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        if address.is_loopback or address.is_unspecified:
            return True
    return bool(os.environ.get(_MAY_DOWNLOAD)) and (_is_hub(host) or host in _hub_addresses)


def noting_hub_addresses(getaddrinfo):
    """A connection names only an address, so the Hub's are noted as they are looked up."""

    def look_up(host, *args, **kwargs):
        found = getaddrinfo(host, *args, **kwargs)
        if _is_hub(_name(host)):
            _hub_addresses.update(address[0] for *_, address in found)
        return found

    return look_up


def _name(host):
    return os.fsdecode(host or "").lower().rstrip(".")


def _is_hub(host):
    urls = (os.environ.get(each) for name in _HUB_ROUTES for each in (name, name.lower()))
    named = {urlsplit(url if "//" in url else f"//{url}").hostname for url in urls if url}
    return host in named or f".{host}".endswith(_HUB_DOMAINS)


def _audit(event, arguments):
    if event in _LOOK_UPS:
        host = arguments[0]
    elif event == "socket.getnameinfo":
        host = arguments[0][0]
    elif event in _SENDS and isinstance(arguments[1], tuple):  # Else it is a file's path.
        host = str(arguments[1][0])
    else:
        return
    if not is_allowed(host):
        raise NetworkRefused(f"Tests stay on loopback, and this one tried {event} for {host!r}.")
