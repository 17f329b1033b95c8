"""S3 servers on loopback, for tests and tools.

    with seaweed() as server, Proxy(server.endpoint, latency=0.02) as proxy:
        buf = dr.open(server.new_url(), storage_options=proxy.options)

A test module gets the fixtures by importing them: `s3_server` runs a test on both servers, and
needs `moto_server` and `seaweed_server` imported too.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property

import pytest

from tests.proxy import Proxy, options_for
from tests.support import missing, need, stay_on_loopback

__all__ = ["Proxy", "Server", "moto", "moto_server", "s3_server", "seaweed", "seaweed_server"]

BUCKET = "diskreplay"
_START_SECONDS = 180


class Server:
    """`options` are the `storage_options` that reach it. So does AWS_ENDPOINT_URL=`endpoint`."""

    def __init__(self, endpoint, process=None):
        self.endpoint, self.process = endpoint, process
        self.options = options_for(endpoint)

    def new_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"

    @cached_property
    def client(self):
        """A plain botocore client, to look at and tamper with objects."""
        from botocore.config import Config
        from botocore.session import Session

        config = Config(signature_version="s3v4", retries={"total_max_attempts": 1})
        return Session().create_client("s3", endpoint_url=self.endpoint, config=config)

    def objects(self, url, detail="ETag"):
        """The entity tag, or the "Size", of every object under a URL, by its key there."""
        where = _where(url + "/")
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=where["Bucket"], Prefix=where["Key"]
        )
        entries = (entry for page in pages for entry in page.get("Contents", []))
        return {entry["Key"].removeprefix(where["Key"]): entry[detail] for entry in entries}

    def read(self, url):
        return self.client.get_object(**_where(url))["Body"].read()

    def signed_link(self, url):
        return self.client.generate_presigned_url("get_object", _where(url))

    def download(self, url, folder):
        for key in self.objects(url):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.read(f"{url}/{key}"))

    def write(self, url, content, **details):
        self.client.put_object(**_where(url), Body=content, **details)

    def remove(self, url):
        self.client.delete_object(**_where(url))


@contextmanager
def moto():
    need("s3fs"), need("moto")
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with running(command) as process:
        yield _ready(f"http://127.0.0.1:{port}", process)


@contextmanager
def seaweed():
    """The server at DISKREPLAY_SEAWEED_URL, or else a new one from DISKREPLAY_WEED or PATH."""
    need("s3fs")
    if endpoint := os.environ.get("DISKREPLAY_SEAWEED_URL"):
        yield _ready(endpoint)
        return
    weed = os.environ.get("DISKREPLAY_WEED") or shutil.which("weed") or missing("SeaweedFS (weed)")
    parts = "s3", "master", "volume", "filer"
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    with tempfile.TemporaryDirectory(prefix="weed-") as folder:
        command = [weed, f"-logdir={folder}", "server", f"-dir={folder}", "-filer", "-s3"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=128", "-s3.port.iceberg=0"]
        command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        with running(command, folder) as process:
            yield _ready(f"http://127.0.0.1:{ports[0]}", process)


@contextmanager
def running(command, folder=None, **variables):
    """A server's process. If it is not ready, the error shows the end of its output."""
    environ = os.environ | variables
    stay_on_loopback(environ)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environ, cwd=folder
        )
        try:
            yield process
        except _NotReady as error:
            log.seek(0)
            error.add_note(log.read()[-3000:].decode(errors="replace"))
            raise
        finally:
            process.kill()
            process.wait()


class _NotReady(RuntimeError):
    pass


def when_ready(probe, errors, process=None):
    """Call `probe` until it raises none of the errors."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            return probe()
        except errors as error:
            if (process and process.poll() is not None) or time.monotonic() > deadline:
                raise _NotReady("the server did not come up") from error
            time.sleep(0.1)


def _ready(endpoint, process=None):
    """In its first 15 s SeaweedFS may take one write, and then stalls until it has volumes."""
    from botocore.exceptions import BotoCoreError, ClientError

    if os.environ.get("AWS_EC2_METADATA_DISABLED") != "true" or not os.getenv("AWS_ACCESS_KEY_ID"):
        stay_on_loopback(os.environ)
    server = Server(endpoint, process)

    def probe():
        if BUCKET not in [bucket["Name"] for bucket in server.client.list_buckets()["Buckets"]]:
            server.client.create_bucket(Bucket=BUCKET)
        for number in range(4):
            server.write(f"s3://{BUCKET}/ready/{number}", bytes(4096))

    when_ready(probe, (BotoCoreError, ClientError), process)
    return server


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def _where(url):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


_servers = ExitStack()


@cache
def _shared(start):
    """Each module that imports a fixture has its own copy of it. They share one server."""
    return _servers.enter_context(start())


@pytest.fixture(scope="session")
def moto_server(request):
    request.config.add_cleanup(_servers.close)
    return _shared(moto)


@pytest.fixture(scope="session")
def seaweed_server(request):
    request.config.add_cleanup(_servers.close)
    return _shared(seaweed)


@pytest.fixture(params=["moto", "seaweed"])
def s3_server(request):
    return request.getfixturevalue(f"{request.param}_server")
