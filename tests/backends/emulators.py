"""Emulators of Azure Blob Storage and Google Cloud Storage, on loopback."""

import base64
import json
import os
import shutil
import socket
import sys
import tempfile
import urllib.request
import uuid
from contextlib import contextmanager

from tests.s3 import BUCKET, free_ports, running, when_ready
from tests.support import ROOT, missing, need

ACCOUNT, KEY = "testing", base64.b64encode(b"hidden account key").decode()


class Azurite:
    def __init__(self, endpoint):
        self.endpoint, self.options = endpoint, self.options_for(endpoint)

    def new_url(self):
        return f"az://{BUCKET}/{uuid.uuid4().hex[:12]}"

    def options_for(self, endpoint):
        login = f"AccountName={ACCOUNT};AccountKey={KEY}"
        return {"connection_string": f"{login};BlobEndpoint={endpoint}/{ACCOUNT}"}

    def make_bucket(self):
        from azure.storage.blob import BlobServiceClient

        with BlobServiceClient.from_connection_string(self.options["connection_string"]) as client:
            client.create_container(BUCKET)


class Gcs:
    def __init__(self, endpoint):
        self.endpoint, self.options = endpoint, self.options_for(endpoint)

    def new_url(self):
        return f"gs://{BUCKET}/{uuid.uuid4().hex[:12]}"

    def options_for(self, endpoint):
        return {"token": "anon", "endpoint_url": endpoint, "project": "testing"}

    def make_bucket(self):
        body, headers = json.dumps({"name": BUCKET}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.endpoint}/storage/v1/b", body, headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


@contextmanager
def azurite():
    """From DISKREPLAY_AZURITE, which names `azurite-blob`, or from PATH."""
    need("adlfs")
    program = os.environ.get("DISKREPLAY_AZURITE") or shutil.which("azurite-blob")
    (port,) = free_ports(1)
    command = [program or missing("Azurite"), "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with (
        tempfile.TemporaryDirectory() as folder,
        running(command, folder, AZURITE_ACCOUNTS=f"{ACCOUNT}:{KEY}") as process,
    ):
        yield _started(Azurite, port, process)


@contextmanager
def gcs():
    need("gcsfs"), need("gcp_storage_emulator")
    (port,) = free_ports(1)
    with running([sys.executable, "-m", "tests.backends.gcs_server", str(port)], ROOT) as process:
        yield _started(Gcs, port, process)


def _started(kind, port, process):
    when_ready(lambda: socket.create_connection(("127.0.0.1", port)).close(), OSError, process)
    server = kind(f"http://127.0.0.1:{port}")
    server.make_bucket()
    return server
