"""What follows a `?` in an address."""

import functools
import http.server
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import treadle
from treadle.storage.fs import objects
from treadle.storage.fs.locations import as_location, without_token

from tests.support.stores import names, summing


@pytest.mark.parametrize("query", ["?token={}", "/?se=2030&sig={}"])
def test_a_token_is_in_no_objects_name_and_may_be_renewed(store, query):
    summing("strict://bucket/run" + query.format("first"))[0].fit(steps=2)
    assert summing("strict://bucket/run" + query.format("second"))[0].step == 2
    assert "run.json" in names(store / "bucket/run")
    assert not [path for path in store.rglob("*") if "first" in path.name or "?" in path.name]


@pytest.mark.parametrize("stored", ["run?token=first", "run/?token=first"])
def test_a_run_under_a_tokens_name_is_not_started_again_and_goes_on_once_moved(store, stored):
    summing("strict://bucket/a")[0].fit(steps=2)
    (old := store / "bucket" / stored).parent.mkdir(exist_ok=True)
    (store / "bucket/a").rename(old)
    with pytest.raises(treadle.TreadleError, match="Move what it holds to bucket/run") as caught:
        summing("strict://bucket/run?token=second")
    assert "first" not in str(caught.value) and "second" not in str(caught.value)
    old.rename(store / "bucket/a").rename(store / "bucket/run")
    assert summing("strict://bucket/run?token=second")[0].step == 2


def test_a_query_that_could_be_a_name_is_one_only_if_the_folder_exists(store):
    with pytest.raises(treadle.TreadleError, match="choose one with no"):
        summing("strict://bucket/run?encoder=big")
    summing("strict://bucket/a")[0].fit(steps=2)
    (store / "bucket/a").rename(store / "bucket/run?encoder=big")
    assert summing("strict://bucket/run?encoder=big")[0].step == 2


def test_the_version_of_an_object_reaches_the_driver():
    assert without_token("bucket/a?versionId=7", lambda folder: []) == "bucket/a?versionId=7"


def test_an_http_server_gets_the_query_after_the_whole_path(tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    (tmp_path / "run").mkdir()
    save_file({"a": np.ones(1)}, file := tmp_path / "run/a.safetensors")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run = as_location("run", f"http://127.0.0.1:{server.server_port}/run?sig=abc")
        content = objects.read(run / file.name)
        server.shutdown()
    assert (content, asked) == (file.read_bytes(), ["/run/a.safetensors?sig=abc"])


def test_on_s3_a_renewed_token_opens_the_same_run(s3):
    summing(f"{s3.address}/run?token=first")[0].fit(steps=2)
    assert summing(f"{s3.address}/run?token=second")[0].step == 2
    assert not [name for name in s3.client().find(s3.address) if "?" in name]
    s3.client().pipe_file(f"{s3.address}/old?token=first/run.json", b"{}")
    with pytest.raises(treadle.TreadleError, match="has a token in its name"):
        summing(f"{s3.address}/old?token=second")
