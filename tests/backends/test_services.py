"""What particular servers and file systems do, each imitated by a proxy, an emulator or a site."""

import base64
import errno
import fcntl
import hashlib
import math
import os
import signal
import ssl
import stat
import time

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset
from tests.backends.conftest import Bucket
from tests.backends.emulators import KEY
from tests.backends.steps import actions, fill, noise
from tests.backends.tls import certificate
from tests.backends.web import Site
from tests.s3 import Proxy, moto
from tests.support import disk_use, episode, need


def test_new_credentials_are_read_when_the_old_ones_expire(bucket, tmp_path, monkeypatch):
    def issue(token):
        login = f"aws_access_key_id = id\naws_secret_access_key = key\naws_session_token = {token}"
        (tmp_path / "credentials").write_text(f"[trainer]\n{login}\n")

    def accept_only(token):
        expired = 400, "ExpiredToken"
        bucket.proxy.refuse = lambda r, _: r.headers["X-Amz-Security-Token"] != token and expired

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    options = {"endpoint_url": bucket.proxy.endpoint, "profile": "trainer"}
    issue("first"), accept_only("first")
    with bucket.open(storage_options=options) as buffer:
        buffer.extend(episode(0, 5))
        accept_only("second")
        with pytest.raises(dr.StorageError, match="ExpiredToken"):
            buffer.flush()
        issue("second")
        buffer.flush()
        issue("third"), accept_only("third")
        buffer.extend(episode(5, 5))
    reader = bucket.open("r", storage_options=options, cache=0)
    assert actions(reader) == list(range(10))
    issue("fourth"), accept_only("fourth")
    assert actions(reader) == list(range(10))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 24 * 2**20], ids=["small", "more than the sockets hold"])
def test_a_stopped_server_fails_a_write_within_the_time_outs(tmp_path, size):
    config = {"read_timeout": 1, "retries": {"total_max_attempts": 2}}
    with moto() as server:
        options = server.options | {"config_kwargs": config}
        with dr.open(url := server.new_url(), storage_options=options, flush_every=None) as buffer:
            buffer.add(frame=noise(1, size)[0])
            server.process.send_signal(signal.SIGSTOP)
            began = time.monotonic()
            with pytest.raises(dr.StorageError, match="timed out"):
                buffer.flush()
            assert time.monotonic() - began < 30
            server.process.send_signal(signal.SIGCONT)
            buffer.clear()
            while buffer_fails_to_flush(buffer):
                assert time.monotonic() - began < 90
        assert len(dr.open(url, "r", storage_options=server.options)) == 0


def buffer_fails_to_flush(buffer):
    """A server that has just woken works through its backlog first."""
    try:
        buffer.flush()
    except dr.StorageError:
        return True
    return False


@pytest.mark.parametrize("refusal", [(400, "InvalidRequest"), (501, "NotImplemented")])
def test_a_server_may_refuse_to_list_from_a_key(bucket, refusal):
    bucket.proxy.refuse = lambda request, _: "start-after" in request.path and refusal
    with bucket.open() as buffer:
        reader = bucket.open("r")
        buffer.extend(episode(0, 5))
    assert reader.refresh() and actions(reader) == list(range(5))
    assert bucket.proxy.count("GET", "start-after") == 1


def test_a_server_may_want_an_md5_with_a_bulk_delete(bucket, tiny):
    def refuse(request, body):
        digest = base64.b64encode(hashlib.md5(body).digest()).decode()
        is_wrong = request.path.endswith("?delete") and request.headers["Content-MD5"] != digest
        return is_wrong and (400, "MissingContentMD5")

    bucket.proxy.refuse = refuse
    with bucket.open() as buffer:
        buffer.extend(episode(0, 40))
        buffer.flush()
        buffer.clear()
    assert not [key for key in bucket.objects() if key.startswith("obs/c")]


@pytest.mark.parametrize("noticed_by", ["a commit", "the lease"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_writer_says_that_its_store_was_wiped(bucket, monkeypatch, noticed_by, is_replaced):
    monkeypatch.setenv("DISKREPLAY_LEASE_SECONDS", "3600")
    fill(bucket), fill(bucket)
    buffer = bucket.open()
    buffer.extend(episode(0, 5))
    for key in bucket.server.objects(bucket.url):
        bucket.server.remove(f"{bucket.url}/{key}")
    if is_replaced:
        fill(bucket, start=100)
    before = bucket.objects()
    if noticed_by == "the lease":
        monkeypatch.setattr("diskreplay.backends.remote.lease._RENEW_AFTER", 0)
        monkeypatch.setattr("diskreplay.backends.remote.lease._TRUSTED_FOR", 0)
    for call in buffer.flush, buffer.close:
        with pytest.raises(dr.LockedError, match="was deleted while this writer had it open"):
            call()
    assert bucket.objects() == before


def ranges_by_botocore(proxy):
    """Only the light client leaves the range out of what it signs."""
    return sum("range" in r.signed for r in proxy.requests if "/frame/c" in r.path)


@pytest.mark.parametrize("trust", ["option", "variable", "anything"])
def test_ranges_come_over_tls_from_a_server_that_is_trusted(
    moto_server, tmp_path, monkeypatch, trust
):
    file, frames = certificate(tmp_path), noise(100, 20_000)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    with Proxy(moto_server.endpoint, tls=context) as proxy:
        bucket = Bucket(moto_server, proxy, tmp_path)
        with bucket.open_elsewhere() as buffer:
            buffer.extend({"frame": frames})
        with pytest.raises(dr.StorageError, match="certificate verify failed"):
            bucket.open("r", config={"retries": {"total_max_attempts": 1}})
        if trust == "variable":
            monkeypatch.setenv("AWS_CA_BUNDLE", file)
        else:
            proxy.options["client_kwargs"] = {"verify": trust == "option" and file}
        reader = bucket.open("r")
        assert np.array_equal(reader.get(reader.ids())["frame"], frames)
        assert ranges_by_botocore(proxy) == 0 < proxy.count("GET", "/frame/c")


def test_a_server_that_checks_signatures_accepts_every_range(seaweed_server, tmp_path):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.compat import HTTPHeaders
    from botocore.credentials import Credentials

    def refuse(request, _):
        names = request.headers["Authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
        again = AWSRequest("GET", f"http://{request.headers['Host']}{request.path}")
        again.headers, again.context["timestamp"] = request.headers, request.headers["X-Amz-Date"]
        auth = S3SigV4Auth(Credentials("testing", "testing-secret"), "s3", "us-east-1")
        auth.headers_to_sign = lambda _: HTTPHeaders.from_dict({n: again.headers[n] for n in names})
        wanted = auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again)
        return not request.headers["Authorization"].endswith(wanted) and (
            403,
            "SignatureDoesNotMatch",
        )

    with Proxy(seaweed_server.endpoint) as proxy:
        bucket, frames = Bucket(seaweed_server, proxy, tmp_path), noise(100, 20_000)
        bucket.url += "/é +%41"
        with bucket.open_elsewhere() as buffer:
            buffer.extend({"frame": frames})
        proxy.refuse = refuse
        reader = bucket.open("r")
        assert np.array_equal(reader.get(reader.ids())["frame"], frames)
        assert ranges_by_botocore(proxy) == 0 < proxy.count("GET", "/frame/c")


@pytest.mark.parametrize("obstacle", ["a proxy option", "a proxy variable", "no ranges"])
def test_botocore_reads_where_the_light_client_cannot(bucket, monkeypatch, obstacle):
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    frames, options = noise(100, 20_000), bucket.server.options.copy()
    with bucket.open_elsewhere() as buffer:
        buffer.extend({"frame": frames})
    if obstacle == "a proxy option":
        options["config_kwargs"] = {"proxies": {"http": bucket.proxy.endpoint}}
    elif obstacle == "a proxy variable":
        monkeypatch.setenv("http_proxy", bucket.proxy.endpoint)
        monkeypatch.setenv("no_proxy", "")
        options["config_kwargs"] = {"connect_timeout": 6}  # So that no older session is shared.
    else:
        options = bucket.proxy.options
        bucket.proxy.inject("whole", "GET", times=math.inf)
    reader = bucket.open("r", storage_options=options)
    assert np.array_equal(reader.get(reader.ids()[::9])["frame"], frames[::9])
    assert ranges_by_botocore(bucket.proxy) >= 12


@pytest.fixture(params=["azurite", "gcs"])
def cloud(request, tmp_path):
    server = request.getfixturevalue(f"{request.param}_server")
    with Proxy(server.endpoint) as proxy:
        proxy.options = server.options_for(proxy.endpoint)
        yield server.new_url(), proxy, {"storage_options": proxy.options, "cache_dir": tmp_path}


@pytest.mark.slow
@pytest.mark.parametrize("after", [False, True], ids=["refused", "carried out"])
def test_every_request_to_another_cloud_may_fail_once(cloud, tiny, monkeypatch, after):
    url, proxy, reach = cloud
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    faults = [503, 500, "drop", 502, 429]
    fault = proxy.inject(faults, times=math.inf, after=after, once_each=True)
    with dr.open(url, capacity=20, **reach) as buffer:
        for start in 0, 20:
            buffer.extend(episode(start, 20))
            buffer.flush()
    assert actions(dr.open(url, "r", **reach)) == list(range(20, 40))
    assert fault.hits >= len(proxy.requests) / 3


@pytest.mark.slow
def test_another_cloud_serves_a_range_in_one_request_and_reports_failures(cloud, monkeypatch):
    url, proxy, reach = cloud
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    frames = noise(100, 20_000)
    with dr.open(url, **reach) as buffer:
        buffer.extend({"frame": frames})
    reader = dr.open(url, "r", **reach)
    reader.sample(1), proxy.requests.clear()
    assert np.array_equal(reader.get(reader.ids()[::10])["frame"], frames[::10])
    assert len(proxy.requests) == 10
    for status, attempts in (503, 8), (403, 1):
        proxy.heal(), proxy.requests.clear(), proxy.inject(status, times=math.inf)
        with pytest.raises(dr.StorageError, match=f"frame/c.*{status}") as failed:
            reader.sample(1)
        assert len(proxy.requests) == attempts and KEY not in str(failed.value)
    proxy.heal()
    with pytest.raises(dr.UsageError, match=r"no (bucket|container) 'absent'"):
        dr.open(url.partition("//")[0] + "//absent/run", **reach)


@pytest.mark.slow
def test_a_server_of_another_cloud_that_lets_a_key_be_created_twice_is_refused(cloud):
    url, proxy, reach = cloud
    if url.startswith("az"):  # The condition is signed, so it cannot be left out on the way.
        proxy.inject(501, "PUT", times=math.inf)
    else:
        proxy.inject("unconditional", "POST", times=math.inf)
    with pytest.raises(dr.UsageError, match="conditional creates"):
        dr.open(url, **reach)


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site, Proxy(site.endpoint) as proxy:
        yield proxy


@pytest.mark.parametrize("fault", [503, "drop"])
def test_every_request_to_a_web_site_may_fail_once(path, site, fault):
    with dr.open(path) as buffer:
        buffer.extend(episode(0, 40))
    site.inject(fault, times=math.inf, once_each=True)
    assert actions(dr.open(f"{site.endpoint}/store", "r")) == list(range(40))
    site.heal(), site.inject(fault, times=math.inf)
    with pytest.raises(dr.StorageError, match="tried 8 times"):
        dr.open(f"{site.endpoint}/store", "r")


@pytest.fixture
def open_hub(site, monkeypatch):
    monkeypatch.setattr(need("huggingface_hub.constants"), "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    options = {"endpoint": site.endpoint, "token": False}
    return lambda: dr.open("hf://datasets/user/data/store", "r", storage_options=options)


def test_a_reader_of_the_hub_catches_up(path, open_hub):
    with dr.open(path) as buffer:
        buffer.extend(episode(0, 40))
    reader = open_hub()
    assert actions(reader) == list(range(40))
    with dr.open(path) as buffer:
        buffer.extend(episode(40, 40))
        buffer.compact()
    assert reader.refresh() and actions(reader) == list(range(80))


def test_a_reader_of_the_hub_fetches_what_it_reads(path, site, open_hub):
    frames = noise(1000, 8192)
    with dr.open(path) as buffer:
        buffer.extend({"frame": frames})
    reader = open_hub()
    assert np.array_equal(reader.get(reader.ids()[::50])["frame"], frames[::50])
    assert site.sent < disk_use(path) / 20


def failing(code, call=None, when=lambda *arguments: True):
    def fail(*arguments):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return call(*arguments)

    return fail


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_locks_is_only_read(path, monkeypatch, code):
    with dr.open(path) as buffer:
        buffer.extend(episode(0, 5))
    monkeypatch.setattr(fcntl, "flock", failing(code))
    with pytest.raises(dr.UsageError, match=r"has no flock.*-o flock"):
        dr.open(path)
    assert actions(dr.open(path, "r")) == list(range(5))


def test_a_file_system_need_not_sync_folders_nor_flush_the_drive(path, tmp_path, monkeypatch):
    synced = []
    sync = failing(errno.EINVAL, synced.append, lambda file: stat.S_ISDIR(os.fstat(file).st_mode))
    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))
    with dr.open(path) as buffer:
        buffer.extend(episode(0, 5))
        synced.clear(), buffer.flush()
        assert synced
    export_dataset(path, tmp_path / "steps.npz", format="npz")
    assert actions(dr.open(path, "r")) == list(range(5))


def test_a_file_system_that_syncs_nothing_is_refused(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    with pytest.raises(dr.StorageError, match="has no fsync"):
        dr.open(path)
