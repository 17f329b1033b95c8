"""How long the viewer takes to answer, on a store of many episodes and one long one."""

import argparse
import http.client
import json
import tempfile
import time
from urllib.parse import urlencode, urlsplit

import numpy as np

import diskreplay as dr
from diskreplay.viewer import Viewer

LENGTH = 50


def steps(count, length, random):
    return {
        "obs": random.normal(size=(count, 8)).astype(np.float32),
        "reward": np.ones(count),
        "terminated": np.arange(1, count + 1) % length == 0,
    }


def ask(viewer, name, **parameters):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(viewer.url).port)
    connection.request("GET", f"/api/{name}?{urlencode(parameters)}")
    response = connection.getresponse()
    body = response.read()
    connection.close()
    assert response.status == 200, body
    return json.loads(body)


def timed(label, call):
    started = time.perf_counter()
    result = call()
    print(f"| {label} | {(time.perf_counter() - started) * 1000:,.0f} |")
    return result


def await_returns(viewer):
    while ask(viewer, "summary")["pending"]:
        time.sleep(0.01)


def measure(folder, episodes, long):
    with timed("Start", lambda: Viewer(folder)) as viewer:
        timed("Read all returns, in the background", lambda: await_returns(viewer))
        chart = timed("Both charts", lambda: ask(viewer, "charts"))
        assert chart["count"] == episodes + 1
        order = {"sort": "return", "descending": 1}
        best = timed("Sort by return", lambda: ask(viewer, "episodes", **order))["rows"]
        assert [row["return"] for row in best[:2]] == [str(long), str(LENGTH)]
        timed("Turn a page", lambda: ask(viewer, "episodes", offset=episodes // 2, **order))
        key = timed("Open the long episode", lambda: ask(viewer, "episode", id=episodes))["key"]
        place = {"key": key, "field": "obs"}
        timed("Plot all of its `obs`", lambda: ask(viewer, "series", stop=long, **place))
        timed("Seek in it", lambda: ask(viewer, "values", start=long // 2, **place))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a hundredth of the size")
    episodes, long = (1000, 10_000) if parser.parse_args().quick else (100_000, 1_000_000)
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with dr.open(folder) as buf:
            for _ in range(episodes // 1000):
                buf.extend(steps(1000 * LENGTH, LENGTH, random))
            buf.extend(steps(long, long, random))
        print(f"{episodes:,} episodes of {LENGTH} steps, and one of {long:,}.\n")
        print("| Action | ms |\n|---|--:|")
        measure(folder, episodes, long)


if __name__ == "__main__":
    main()
