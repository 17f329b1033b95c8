import math
import traceback
from urllib.parse import quote

import pytest

import diskreplay as dr
from diskreplay.base.urls import shown_url
from tests.backends.steps import actions
from tests.support import cli, episode

KEY, SECRET, TOKEN = "hidden-key-id", "hidden/secret+value", "hidden-session-token"


def reach(bucket, how, monkeypatch):
    """A URL and options that pass the credentials in one of the ways there are."""
    url, options = bucket.url, {"endpoint_url": bucket.proxy.endpoint}
    if how == "options":
        options |= {"key": KEY, "secret": SECRET, "token": TOKEN}
    elif how == "client":
        options["client_kwargs"] = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    elif how == "environment":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    else:
        url = url.replace("//", f"//{KEY}:{SECRET if how == 'url' else quote(SECRET, safe='')}@")
    return url, options


def everything_about(error):
    texts = traceback.format_exception(type(error), error, None)
    while error:
        texts.append(repr(error))
        error = error.__cause__ or error.__context__
    return "".join(texts)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["options", "client", "environment", "url", "escaped url"])
def test_no_credential_reaches_a_store_a_cache_or_a_message(bucket, how, monkeypatch):
    url, options = reach(bucket, how, monkeypatch)
    with dr.open(url, storage_options=options, cache_dir=bucket.cache_dir) as buffer:
        buffer.extend(episode(0, 5))
        buffer.checkpoint("one")
        assert (buffer.url, actions(buffer)) == (bucket.url, list(range(5)))
        with pytest.raises(dr.LockedError) as locked:
            dr.open(url, storage_options=options)
        seen = [repr(buffer), repr(buffer.view(last=2)), repr(buffer.__reduce__())]
    bucket.proxy.inject(403, times=math.inf)
    with pytest.raises(dr.StorageError, match=r"Credential=\*\*\*") as denied:
        dr.open(url, storage_options=options)
    seen += [everything_about(locked.value), everything_about(denied.value)]
    for key in bucket.server.objects(bucket.url):
        seen += [key, bucket.server.read(f"{bucket.url}/{key}")]
    seen += [(file, file.read_bytes()) for file in bucket.cache_dir.glob("*/*")]
    assert "hidden" not in repr(seen)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("nosuch://user:hidden@host/run?token=hidden-too", {}),
        ("nosuch://user:hidden::hidden@host/run", {}),
        ("nosuch://[::1]:9/run?token=hidden", {}),
        ("s3://user:hidden@bucket/run\0", {}),
        ("s3://bucket/run?X-Amz-Signature=hidden", {}),
        ("s3://bucket/run", {"endpoint_url": "not a url://user:hidden@127.0.0.1"}),
        ("s3://bucket/run", {"key": "hidden", "username": "hidden"}),
    ],
)
def test_a_refusal_to_open_shows_no_credential(url, options):
    with pytest.raises(dr.Error) as refused:
        dr.open(url, storage_options=options)
    assert "hidden" not in everything_about(refused.value)


@pytest.mark.slow
def test_the_command_line_shows_no_credential(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.server.endpoint)
    url = bucket.url.replace("//", f"//{KEY}:{SECRET}@")
    with dr.open(url) as buffer:
        buffer.extend(episode(0, 5))
    found, absent = cli("info", url, "--json"), cli("info", url + "/absent")
    assert (found.returncode, absent.returncode) == (0, 1)
    assert "hidden" not in found.stdout + found.stderr + absent.stdout + absent.stderr


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://id:a/b+c@bucket/run", "s3://bucket/run"),
        ("s3://id:12/b@bucket/run", "s3://bucket/run"),
        ("s3://bucket/lr:3@seed1", "s3://bucket/lr:3@seed1"),
        ("https://token@host:8080/a@b?sig=1", "https://host:8080/a@b"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
        ("ftp://user:p@ss@host/run", "ftp://host/run"),
        ("zip://run::s3://id:secret@bucket/a.zip", "zip://run::s3://bucket/a.zip"),
        ("/runs/a:b@c?d", "/runs/a:b@c?d"),
    ],
)
def test_a_url_is_shown_with_its_location_alone(url, shown):
    assert shown_url(url) == shown
