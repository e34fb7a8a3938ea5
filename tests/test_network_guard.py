"""Events are raised by hand, so nothing here is looked up or connected to."""

import subprocess
import sys

import pytest

import network_guard
from network_guard import NetworkRefused, downloading, is_allowed

ELSEWHERE = "192.0.2.1"  # Reserved for documentation.


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "::ffff:127.0.0.1", b"localhost", None])
def test_loopback_is_allowed(host):
    sys.audit("socket.getaddrinfo", host, 80, 0, 0, 0)


@pytest.mark.parametrize(
    "event",
    [
        ("socket.connect", None, (ELSEWHERE, 80)),
        ("socket.connect", None, ("2001:db8::1", 80, 0, 0)),
        ("socket.sendto", None, (ELSEWHERE, 53)),
        ("socket.getaddrinfo", "host.invalid", 80, 0, 0, 0),
        ("socket.gethostbyname", "127.0.0.1.invalid"),
        ("socket.gethostbyaddr", ELSEWHERE),
        ("socket.getnameinfo", (ELSEWHERE, 80)),
    ],
)
def test_all_else_is_refused_even_during_a_download(event):
    with pytest.raises(NetworkRefused):
        sys.audit(*event)
    with downloading(), pytest.raises(NetworkRefused):
        sys.audit(*event)


def test_the_hub_is_allowed_only_during_a_download(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.invalid/hub")
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setattr(network_guard, "_hub_addresses", set())
    look_up = network_guard.noting_hub_addresses(lambda *_: [(2, 1, 6, "", (ELSEWHERE, 443))])
    look_up("mirror.invalid", 443)
    hosts = ["huggingface.co", "files.hf.co", "mirror.invalid", "proxy.invalid", ELSEWHERE]
    with downloading():
        assert all(map(is_allowed, hosts)) and not is_allowed("nothuggingface.co")
    assert not any(map(is_allowed, hosts))


def test_a_child_process_is_guarded_too():
    script = "import sys; assert sys.modules['gcsfs'] is None; "
    script += f"sys.audit('socket.connect', None, ('{ELSEWHERE}', 80))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "NetworkRefused" in done.stderr
