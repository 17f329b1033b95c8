"""Slow links, dead addresses and servers that ask for patience, with each kind of service."""

import math
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from email.utils import formatdate

import numpy as np
import pytest

import diskreplay as dr
from tests.backends.steps import actions, fill, noise
from tests.backends.tls import certificate
from tests.backends.web import Site
from tests.proxy import Proxy, options_for
from tests.support import episode, need

DRIVER = "diskreplay.backends.remote.driver"
TIMEOUTS = {
    "moto": lambda seconds: {"config_kwargs": {"read_timeout": seconds}},
    "azurite": lambda seconds: {"read_timeout": seconds},
    "gcs": lambda seconds: {"requests_timeout": need("aiohttp").ClientTimeout(sock_read=seconds)},
}


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")


@pytest.fixture
def service(request, path):
    """A store of 40 steps: its URL, a proxy, and the options that go through the proxy."""
    with ExitStack() as stack:
        if request.param == "web":
            with dr.open(path) as buffer:
                buffer.extend(episode(0, 40))
            proxy = stack.enter_context(Proxy(stack.enter_context(Site(path.parent)).endpoint))
            yield f"{proxy.endpoint}/store", proxy, {}
            return
        server = request.getfixturevalue(f"{request.param}_server")
        with dr.open(url := server.new_url(), storage_options=server.options) as buffer:
            buffer.extend(episode(0, 40))
        proxy = stack.enter_context(Proxy(server.endpoint))
        yield url, proxy, getattr(server, "options_for", options_for)(proxy.endpoint)


@pytest.fixture
def secure_proxy(moto_server, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate(tmp_path))
    with Proxy(moto_server.endpoint, tls=context) as proxy:
        proxy.options["client_kwargs"] = {"verify": False}
        yield proxy


def upload_slowly(url, proxy, options):
    """A megabyte, which takes over twice the time-out. Returns the megabytes that were sent."""
    steps = {f"f{number}": noise(1, 2**18, number) for number in range(4)}
    proxy.throttle(400_000)
    with dr.open(url, storage_options=options, flush_every=None) as buffer:
        buffer.extend(steps)
    reader = dr.open(url, "r", storage_options=options)
    batch = reader.get(reader.ids())
    assert all(np.array_equal(batch[name], steps[name]) for name in steps)
    return proxy.received / 2**20


@pytest.mark.slow
@pytest.mark.parametrize("kind", TIMEOUTS)
def test_a_slow_upload_is_not_taken_for_a_stall(request, kind):
    server = request.getfixturevalue(f"{kind}_server")
    with Proxy(server.endpoint) as proxy:
        options = getattr(server, "options_for", options_for)(proxy.endpoint) | TIMEOUTS[kind](1)
        assert upload_slowly(server.new_url(), proxy, options) < 1.5


def test_uploads_may_share_a_slow_secure_link(moto_server, secure_proxy):
    options = secure_proxy.options | TIMEOUTS["moto"](1)
    assert upload_slowly(moto_server.new_url(), secure_proxy, options) < 1.5


@pytest.mark.slow
def test_slow_uploads_to_google_cloud_leave_room_for_others(gcs_server):
    """The lease must be renewed meanwhile."""
    with Proxy(gcs_server.endpoint) as proxy:
        buffer = dr.open(
            gcs_server.new_url(), storage_options=gcs_server.options_for(proxy.endpoint)
        )
        buffer.extend({f"f{number}": noise(1, 10) for number in range(16)})
        waiting = []

        def hold_shards(request, body):
            if b"/c.0" in body[:300]:
                waiting.append(request)
                deadline = time.monotonic() + 3
                while len(waiting) < 16 and time.monotonic() < deadline:
                    time.sleep(0.01)

        proxy.refuse = hold_shards
        buffer.close()
        assert max(request.at_once for request in proxy.requests) >= 16


@pytest.mark.slow
@pytest.mark.parametrize("service", ["gcs", "web"], indirect=True)
def test_a_stalled_connection_fails_with_no_time_out_given(service, monkeypatch):
    url, proxy, options = service
    monkeypatch.setattr(f"{DRIVER}.STALL_SECONDS", 0.5, raising=False)
    monkeypatch.setattr(f"{DRIVER}.PATIENCE", 0)
    reader = dr.open(url, "r", storage_options=options)
    with ThreadPoolExecutor(1) as pool:
        proxy.inject("hang", "GET", "obs/c", times=math.inf)
        try:
            with pytest.raises(dr.StorageError, match=r"obs/c.*Timeout"):
                pool.submit(actions, reader).result(15)
        finally:
            proxy.heal()
    assert actions(reader) == list(range(40))


@contextmanager
def dropping_packets(address):
    """A listener whose backlog is full answers no new connection."""
    with socket.socket() as listener, socket.socket() as first:
        listener.bind(address)
        listener.listen(0)
        first.connect(address)
        yield


def resolve_to(monkeypatch, *addresses):
    """Every name has these addresses."""
    resolve = socket.getaddrinfo

    def fake(host, *more, **rest):
        hosts = [host] if host.startswith("127.") else addresses
        return [found for each in hosts for found in resolve(each, *more, **rest)]

    monkeypatch.setattr(socket, "getaddrinfo", fake)


def test_the_next_address_is_tried_when_the_first_drops_packets(bucket, monkeypatch):
    fill(bucket)
    resolve_to(monkeypatch, "127.0.0.2", "127.0.0.1")
    port = bucket.proxy.server_port
    config = {"connect_timeout": 2, "retries": {"total_max_attempts": 1}}
    options = options_for(f"http://localhost:{port}") | {"config_kwargs": config}
    with dropping_packets(("127.0.0.2", port)):
        assert actions(bucket.open("r", storage_options=options)) == list(range(40))


def busy_for_a_second(proxy, key, headers):
    """Refuse the key from its first request on, as `headers()` says."""
    times = []

    def refuse(request, _):
        if key in request.path.replace("%2F", "/"):
            times.append(time.monotonic())
            return times[-1] < times[0] + 1 and (429, "TooManyRequests", headers())
        return None

    proxy.refuse = refuse


@pytest.mark.parametrize("key", ["action/c", "_log/commits"])
@pytest.mark.parametrize(
    "service",
    ["moto", "web", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gcs", "azurite"))],
    indirect=True,
)
def test_a_wait_that_the_server_asks_for_is_obeyed(service, monkeypatch, key):
    url, proxy, options = service
    monkeypatch.setattr(f"{DRIVER}.PATIENCE", 0.5)
    busy_for_a_second(proxy, key, lambda: {"Retry-After": "1"})
    assert actions(dr.open(url, "r", storage_options=options)) == list(range(40))


@pytest.mark.parametrize(
    "headers",
    [
        {"Date": formatdate(1000, usegmt=True), "Retry-After": formatdate(1001, usegmt=True)},
        {"RateLimit": '"resolvers";r=0;t=1'},
    ],
    ids=["a date", "a quota"],
)
def test_a_wait_may_be_asked_for_in_other_ways(bucket, headers):
    fill(bucket)
    busy_for_a_second(bucket.proxy, "action/c", lambda: headers)
    assert actions(bucket.open("r")) == list(range(40))
    assert bucket.proxy.count("GET", "action/c") == 2


@pytest.mark.parametrize(("wait", "said"), [("86400", "try again in 86400 s"), ("-", "tried 8")])
def test_an_endless_or_senseless_wait_is_not_obeyed(bucket, wait, said):
    bucket.proxy.refuse = lambda *_: (503, "SlowDown", {"Retry-After": wait})
    with pytest.raises(dr.StorageError, match=said):
        bucket.open()


def test_a_flush_does_not_wait_for_a_refused_head_note(bucket):
    def note():
        return bucket.server.read(f"{bucket.url}/_log/head").split()

    def newest():
        return max(key for key in bucket.objects() if "_log/commits" in key).encode()

    proxy = bucket.proxy
    with bucket.open() as buffer:
        buffer.extend(episode(0, 5))
        buffer.flush()
        refused = proxy.inject(429, "PUT", "_log/head")
        held = proxy.inject("hold", "PUT", "_log/head")
        with ThreadPoolExecutor(1) as pool:
            try:
                for start in 5, 10, 15:
                    buffer.extend(episode(start, 5))
                    pool.submit(buffer.flush).result(10)
                assert actions(bucket.open_elsewhere("r")) == list(range(20))
                assert held.reached.wait(10) and refused.hits == 1 and note()[0] not in newest()
            finally:
                proxy.heal()
        deadline = time.monotonic() + 10
        while note()[0] not in newest():
            assert time.monotonic() < deadline
        proxy.inject(429, "PUT", "_log/head", times=3)
        buffer.extend(episode(20, 5))
    assert note()[0] in newest() and note()[1] == b"closed"


@pytest.mark.parametrize(
    "arn",
    ["s3:{}:accesspoint/name", "s3-outposts:{}:outpost/op-1/accesspoint/name"],
    ids=["in a region", "on an outpost"],
)
def test_an_access_point_stands_for_a_bucket(bucket, secure_proxy, monkeypatch, arn):
    def route(request, _):
        assert request.headers["Host"].startswith("name-123456789012.")
        request.headers.replace_header("Host", secure_proxy.upstream)
        request.path = "/diskreplay" + request.path.replace("/?", "?")

    resolve_to(monkeypatch, "127.0.0.1")
    secure_proxy.refuse = route
    bucket.url += "/run@1"
    url = bucket.url.replace("diskreplay", "arn:aws:" + arn.format("us-east-1:123456789012"))
    endpoint = secure_proxy.endpoint.replace("127.0.0.1", "localhost")
    options = secure_proxy.options | {"endpoint_url": endpoint}
    with dr.open(url, storage_options=options) as buffer:
        buffer.extend(episode(0, 40))
        assert buffer.url == url
    assert actions(dr.open(url, "r", storage_options=options)) == list(range(40))
    assert actions(bucket.open_elsewhere("r")) == list(range(40))
