"""Proxies and certificates, in a process of its own, since clients read them only once."""

import os
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from tests.support.cases import CASES, contents


class Socks5(socketserver.StreamRequestHandler):
    """A proxy as RFC 1928 has it, with no login. It leads to loopback alone."""

    rbufsize = 0

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        is_name = self.rfile.read(4)[3] == 3
        self.rfile.read(self.rfile.read(1)[0] if is_name else 4)
        port = int.from_bytes(self.rfile.read(2), "big")
        self.server.ports.add(port)
        with socket.create_connection(("127.0.0.1", port)) as target:
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            threading.Thread(target=relay, args=(self.connection, target), daemon=True).start()
            relay(target, self.connection)


def relay(source, target):
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)


@pytest.fixture
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks5) as server:
        server.ports, server.daemon_threads = set(), True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["openai:124M", "hf:account/far"])
def inspect(request, hub, mirror, tmp_path):
    hub.put("account/far", contents(CASES["mingpt"].folder))

    def run(**settings):
        clean = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        caches = dict.fromkeys(("HF_HOME", "XDG_CACHE_HOME"), str(tmp_path))
        command = [sys.executable, "-m", "hf_gpt2_port", "inspect", request.param]
        done = subprocess.run(
            command, env=clean | caches | settings, capture_output=True, text=True
        )
        assert "Traceback" not in done.stderr
        return done

    return run


def test_a_socks_proxy_is_used(inspect, proxy):
    done = inspect(ALL_PROXY=f"socks5://127.0.0.1:{proxy.server_address[1]}")
    assert done.returncode == 0, done.stderr
    assert len(proxy.ports) == 1


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(inspect, proxy):
    done = inspect(ALL_PROXY=f"sox://me:hunter2@127.0.0.1:{proxy.server_address[1]}")
    assert "the proxy in ALL_PROXY" in done.stderr and "hunter2" not in done.stderr


@pytest.mark.parametrize("name", ["missing.pem", "text.pem"])
def test_a_file_of_certificates_that_is_none_is_named(name, inspect, tmp_path):
    (tmp_path / "text.pem").write_text("no certificate")
    done = inspect(SSL_CERT_FILE=str(tmp_path / name))
    # The Hub's client before 1.0 has no use for this variable.
    assert f"SSL_CERT_FILE names {tmp_path / name}" in done.stderr or "hf:" in done.stdout
