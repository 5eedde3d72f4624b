"""No secret and no control character reaches a message or a file."""

import io
import pickle
import subprocess
import traceback
import urllib.parse

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import treadle
from treadle import errors
from treadle.crossval import pool
from treadle.errors.redaction import clean, printable, redact_error, redacted, redacted_setting
from treadle.storage.fs.locations import as_location

from tests.support import compare

ADDRESS = "https://me:hunter2@example.org/data?X-Amz-Signature=opensesame"
STEERING = "a\x1b[2J\x9b\u202eb\u2066\r\u2028"
SPELT_OUT = r"a\x1b[2J\x9b\u202eb\u2066\r\u2028"


def has_secret(text):
    return "hunter2" in text or "opensesame" in text


def shown(error):
    return "".join(traceback.format_exception(error)) + repr(error)


def small_run(step=lambda batch: {}, **options):
    return treadle.Run(step, treadle.Batches(np.arange(4.0), 2), **{"sinks": [], **options})


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    *[st.text("12/@?#:=&%'\",é ", max_size=4)] * 2, st.sampled_from(["me", "a.b", "a@b.org", ""])
)
def test_a_password_is_hidden_whatever_it_holds(before, after, user):
    # That would be a chain of two addresses.
    assume(not ("::" in f":{before}" and "://" in after))
    address = f"sftp://{user}:{before}hunter2{after}@host/runs/a"
    place = as_location("directory", address)
    assert not has_secret(f"{place} {place / 'b'} {place.parent} {redacted_setting('x', address)}")
    assert not has_secret(place.origin.scrubbed(f"No login for {before}hunter2{after}."))
    # In prose, a space or a second scheme may as well end the address.
    if " " not in before + after and "://" not in before + after:
        assert not has_secret(redacted(f"Cannot open {address!r}, or {address}."))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See http://me:two words@host/a.", "See http://***@host/a."),
        ("'https://ghp_abc@host/a', 's3://b/c'", "'https://***@host/a', 's3://b/c'"),
        ("zip://a/b::sftp://me:pw@host/c.zip", "zip://a/b::sftp://***@host/c.zip"),
        ("(az://a/b?se=2030&sig=abc%3D).", "(az://a/b?***)."),
        ("./s3:/key:pw@bucket/run", "./s3:/***@bucket/run"),
        ("with url: /api/runs?a=1&token=abc (Caused", "with url: /api/runs?a=1&token=*** (Caused"),
        ("{'Authorization': 'Bearer abc.def'}", "{'Authorization': 'Bearer ***'}"),
        ("https://host:80/a?to=me@b.org&t=abc", "https://***"),
        ("host=db password=abc port=1", "host=db password=*** port=1"),
        ("AccountKey=abc==;PWD=abc;a=1", "AccountKey=***;PWD=***;a=1"),
        ("https://host/a#access_token=abc", "https://host/a#access_token=***"),
        ("Login(api_key='abc', password=None)", "Login(api_key='***', password=None)"),
    ],
)
def test_credentials_are_masked_in_prose(text, expected):
    assert redacted(text) == redacted(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "abfs://container@account.dfs.core.windows.net/run",
        "http://127.0.0.1:9000/runs/top@1 or http://[::1]:80/a@b",
        "hf://datasets/org/name@main/a.parquet",
        "https://host/data?page=2&name=wikitext-103-raw-v1-train",
        "s3://bucket/shard-?????-of-00064-train.tar",
        "x=1;pass=2;monkey=3, or pass password=.",
        "Did you mean s3://bucket/run? Ask me@example.org.",
        "Could not read s3://bucket: ask me@example.org, or see http://host:80 or a@b.",
        "می\u200cخورم 👩\u200d💻 C:\\data\nOn two lines.",
    ],
)
def test_text_with_no_secret_is_left_as_it_is(text):
    assert clean(text) == text


def test_an_error_shows_no_secret_in_its_causes_or_notes_in_any_process():
    with pytest.raises(treadle.StorageError) as caught:
        try:
            try:
                raise ExceptionGroup("all", [FileNotFoundError(2, "Not found", ADDRESS)])
            except Exception:
                raise RuntimeError(ValueError(ADDRESS))  # noqa: B904
        except RuntimeError as error:
            raise treadle.StorageError(f"Could not read {ADDRESS} for {STEERING}") from error
    caught.value.add_note(ADDRESS)
    assert not has_secret(shown(caught.value))
    assert str(caught.value) == f"Could not read https://***@example.org/data?*** for {SPELT_OUT}"
    assert not has_secret(shown(pickle.loads(pool._failure(OSError(ADDRESS)))))


def test_a_steps_own_error_keeps_its_class_and_loses_its_secret():
    def step(batch):
        raise ConnectionError(f"403 for {ADDRESS}")

    with pytest.raises(ConnectionError, match="403 for https") as caught:
        small_run(step).train(1)
    assert not has_secret(shown(caught.value))


def test_an_error_loses_a_secret_in_any_value_that_it_shows_and_keeps_the_others():
    class HttpError(Exception):
        def __str__(self):
            return f"403 for {self.parts.query}, {self.parts.path}"

    error = HttpError()
    error.request, error.parts = {"url": ADDRESS}, urllib.parse.urlsplit("/a?b=1&sig=opensesame")
    for each in (error, subprocess.CalledProcessError(1, ["curl", ADDRESS]), KeyError({ADDRESS})):
        redact_error(each)
        assert not has_secret(shown(each))
    assert (str(error), error.request) == ("403 for b=1&sig=***, /a", {"url": ADDRESS})


def test_a_setting_is_a_secret_by_its_name_or_else_by_its_look():
    random = "3f9a0c7be21d48f6a5b09c17"
    secrets = {"dbPassword": "a", "password": 1234, "wandb_key": random, "slack_token": random}
    assert redacted_setting("", secrets) == dict.fromkeys(secrets, "***")
    ordinary = {"sort_key": "valid/MulticlassF1ScoreMacro", "token": 5, "revision": random}
    assert redacted_setting("", ordinary) == ordinary


def test_a_warning_about_a_sink_shows_no_secret():
    class Failing(treadle.Sink):
        def write(self, row):
            raise OSError(ADDRESS)

    with pytest.warns(treadle.TreadleWarning, match="example.org") as seen:
        small_run(sinks=[Failing()]).train(1)
    assert not has_secret(str(seen[0].message))


def test_a_config_is_stored_without_secrets_and_may_renew_them(tmp_path):
    def launch(secret, pad="<pad>"):
        config = {
            "data": [f"https://host/a?sig={secret}"],
            "database": f"postgresql+psycopg://me:{secret} 1@host/db",
            "hub": {"api_key": secret, "hf_token": secret},
            "pad_token": pad,
        }
        return small_run(directory=tmp_path, config=config)

    launch("hunter2").fit(steps=1)
    assert launch("opensesame").fit(steps=2).step == 2
    assert not has_secret(b"".join(compare.contents(tmp_path).values()).decode(errors="ignore"))
    with pytest.raises(treadle.UsageError, match="pad_token"):
        launch("hunter2", pad="[PAD]")


def test_a_cross_validation_records_no_secret(tmp_path):
    def train_fold(fold, source=ADDRESS, secret_key="hunter2"):
        password = "hunter2"
        settings = dict({"api_key": "hunter2"}, hf_token="hunter2")
        return {"length": len([password, settings, f"s3://me:hunter2@bucket/{fold}"])}

    treadle.cross_validate(train_fold, [([0], [1]), ([1], [0])], directory=tmp_path)
    recorded = (tmp_path / "folds.json").read_text()
    assert "example.org" in recorded and "@bucket" in recorded and not has_secret(recorded)


@pytest.mark.parametrize("format", ["lines", "bar"])
def test_a_metrics_name_stays_visible_text_on_the_console(format, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    sink = treadle.Console(format, every=1, file=(file := io.StringIO()))
    small_run(lambda batch: {STEERING: 1}, sinks=[sink]).train(1)
    assert f"train/{SPELT_OUT}" in file.getvalue() and "\u202e" not in file.getvalue()


def test_a_name_cannot_forge_a_line_or_fail_to_be_encoded():
    assert errors.choices("x", ["a\nb"]) == r"The names are: a\nb."
    assert printable("a\udc80") == r"a\udc80"
