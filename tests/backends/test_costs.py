from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import episode


@pytest.mark.slow
def test_the_thousandth_segment_costs_what_the_first_did(real_bucket, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.array.MAX_SEGMENT_ROWS", 16)
    monkeypatch.setenv("DISKREPLAY_LEASE_SECONDS", "3600")
    proxy, costs = real_bucket.proxy, []
    with real_bucket.open() as buffer:
        for hundred in range(1, 11):
            proxy.requests.clear()
            proxy.sent = proxy.received = 0
            while proxy.count("PUT", "/x/c") < 100:
                buffer.extend({"x": np.arange(160) * hundred})
                buffer.flush()
            segments = proxy.count("PUT", "/x/c")
            costs.append(np.array([len(proxy.requests), proxy.received, proxy.sent]) / segments)
        buffer.clear()
    assert (costs[-1] <= 1.2 * costs[0]).all(), costs


def test_closing_uploads_many_objects_at_once(real_bucket, tiny):
    buffer, proxy = real_bucket.open(), real_bucket.proxy
    buffer.extend(episode(0, 300))
    proxy.inject("hold", "PUT", "_index/", times=15)
    sixteenth = proxy.inject("hold", "PUT", "_index/")
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(buffer.close)
        reached = sixteenth.reached.wait(10)
        proxy.heal()
        closing.result()
    assert reached


def test_adding_does_not_wait_for_an_upload(bucket, tiny):
    with bucket.open() as buffer:
        upload = bucket.proxy.inject("hold", "PUT", "/x/c")
        for number in range(20):
            buffer.add(x=number)
        assert upload.reached.wait(10)
        assert buffer.get(buffer.ids())["x"].tolist() == list(range(20))
        assert bucket.proxy.count("PUT", "/x/c") == 1
        bucket.proxy.heal()
