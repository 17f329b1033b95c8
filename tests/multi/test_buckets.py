"""Several stores in a bucket."""

import pytest

import diskreplay as dr
from diskreplay.multi import find_stores
from tests.multi.stores import fill
from tests.s3 import Proxy, moto_server  # noqa: F401


@pytest.fixture
def bucket(moto_server, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server.endpoint)
    monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    return moto_server


@pytest.mark.slow
def test_a_prefix_is_followed_and_its_stores_are_read_side_by_side(bucket):
    prefix = bucket.new_url()
    urls = [fill(f"{prefix}/run-{number}", 100 * number, [5]) for number in range(3)]
    bucket.write(f"{prefix}/run-notes/text", b"")
    for address in (prefix, f"{prefix}/run-*", f"{prefix[:-1]}[0-9a-f]/*"):
        assert find_stores(address, bucket.options) == urls
    with Proxy(bucket.endpoint, latency=0.05) as proxy:
        many = dr.open_many(prefix, storage_options=proxy.options, refresh_every=None)
        fill(f"{prefix}/run-3", 300, [5])
        assert many.refresh()
        proxy.requests.clear()
        assert many.get(many.ids()[::5], fields="action")["action"].tolist() == [0, 100, 200, 300]
        assert max(request.at_once for request in proxy.requests) > 1


def test_a_login_in_the_address_is_used_and_never_shown(bucket):
    prefix = bucket.new_url()
    fill(f"{prefix}/a", 0, [2])
    with_login = prefix.replace("://", "://someone:hunter22@")
    assert dr.open_many(with_login).urls == [f"{prefix}/a"]
    with pytest.raises(dr.UsageError) as refusal:
        dr.open_many(f"{with_login}/absent")
    assert "hunter22" not in str(refusal.value)
