import pytest

import diskreplay as dr
from tests.backends import emulators
from tests.s3 import Proxy, moto_server, s3_server, seaweed_server

__all__ = ["moto_server", "s3_server", "seaweed_server"]


class Bucket:
    """One store's URL on a server, and a proxy to reach it through."""

    def __init__(self, server, proxy, folder):
        self.server, self.proxy, self.url = server, proxy, server.new_url()
        self.cache_dir = folder / "cache"

    def open(self, mode="a", config=None, **options):
        reach = self.proxy.options | {"config_kwargs": config}
        usual = {"storage_options": reach, "cache_dir": self.cache_dir, "flush_every": None}
        return dr.open(self.url, mode, **usual | options)

    def open_elsewhere(self, mode="a", **options):
        """Past the proxy, with no cache in common."""
        other = {"storage_options": self.server.options, "cache_dir": f"{self.cache_dir}-other"}
        return self.open(mode, **other | options)

    def objects(self):
        """All but the lease, which changes whenever it is renewed."""
        found = self.server.objects(self.url)
        return {key: tag for key, tag in found.items() if not key.startswith("_log/lease/")}


@pytest.fixture(scope="session")
def azurite_server():
    with emulators.azurite() as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server():
    with emulators.gcs() as server:
        yield server


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("diskreplay.backends.remote.driver.FIRST_WAIT", 0.001)


@pytest.fixture
def bucket(moto_server, tmp_path):
    with Proxy(moto_server.endpoint) as proxy:
        yield Bucket(moto_server, proxy, tmp_path)


@pytest.fixture
def each_bucket(s3_server, tmp_path):
    """On moto, and on SeaweedFS."""
    with Proxy(s3_server.endpoint) as proxy:
        yield Bucket(s3_server, proxy, tmp_path)


@pytest.fixture
def real_bucket(seaweed_server, tmp_path):
    with Proxy(seaweed_server.endpoint) as proxy:
        yield Bucket(seaweed_server, proxy, tmp_path)
