"""Against a real S3 server."""

import random
import signal

import fsspec
import pytest

import treadle
from treadle.storage.fs import objects
from treadle.storage.fs.locations import as_location

from tests.support import compare
from tests.support.seaweed import KEY, SECRET
from tests.support.stores import summing

# A busy machine can make the server slow enough for that.
pytestmark = pytest.mark.filterwarnings(r"ignore:\[store-outage\]")


def test_a_killed_run_resumes_on_a_machine_with_an_empty_disk(s3, launch, whole, tmp_path, cli):
    (disk := tmp_path / "disk").mkdir()
    child = launch(
        "kill_on_another_machine.py",
        s3.address,
        env={**s3.env, "TMPDIR": disk, "FSSPEC_TREADLE_LEASE": 1},
    )
    assert child.wait() == -signal.SIGKILL, child.stderr
    assert not list(disk.iterdir()) and len(treadle.history(s3.address)) == 4
    run, total = summing(s3.address, keep=1)
    assert run.step == 2
    run.fit(steps=8)
    assert (compare.rows(run.directory), total.value.tolist()) == whole
    assert [each["name"] for each in cli.json("verify", s3.address)["checkpoints"]] == [
        "step-000000008"
    ]


def test_the_server_refuses_a_second_creation(s3):
    address = as_location("directory", s3.address) / "once"
    assert [objects.create(address, text) for text in (b"a", b"b", b"a")] == [True, False, True]


def test_the_parts_of_our_unfinished_uploads_are_dropped_and_no_others(s3):
    client, prefix = s3.client(), s3.address.removeprefix("s3://bucket/")
    theirs = [f"{prefix}/data.bin", f"{prefix}-2/checkpoints/step-000000001/model.safetensors"]
    for key in (f"{prefix}/checkpoints/step-000000001/model.safetensors", *theirs):
        client.call_s3("create_multipart_upload", Bucket="bucket", Key=key)
    summing(s3.address)
    assert sorted(each["Key"] for each in client.list_multipart_uploads("bucket")) == sorted(theirs)


def test_unfinished_uploads_are_dropped_from_every_page_of_their_list(s3, monkeypatch):
    client, prefix = s3.client(), s3.address.removeprefix("s3://bucket/")
    for step in range(1, 6):
        key = f"{prefix}/checkpoints/step-00000000{step}/model.safetensors"
        client.call_s3("create_multipart_upload", Bucket="bucket", Key=key)
    ask = type(client)._call_s3

    async def in_pairs(self, method, *arguments, **options):
        options |= {"MaxUploads": 2} if method == "list_multipart_uploads" else {}
        return await ask(self, method, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(type(client), "call_s3", fsspec.asyn.sync_wrapper(in_pairs))
        summing(s3.address)[0].train(1)
    assert not [each for each in client.list_multipart_uploads("bucket") if prefix in each["Key"]]


def test_wrong_credentials_are_a_clear_error(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistaken")
    with pytest.raises(treadle.StorageError, match=f"{s3.address}.*Check the credentials"):
        summing(s3.address)


def test_a_secret_that_is_renewed_in_the_credentials_file_is_taken_up(
    s3, whole, tmp_path, monkeypatch
):
    def issue(secret):
        text = f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {secret}\n"
        (tmp_path / "credentials").write_text(text)
        s3.start(secret)

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    issue(SECRET)
    run, total = summing(s3.address)
    run.on("step", once=3)(lambda run: issue("renewed"))
    run.fit(steps=8)
    assert (compare.rows(run.directory), total.value.tolist()) == whole


def test_a_server_killed_during_an_upload_costs_no_checkpoint(s3, whole, monkeypatch):
    upload = objects.upload

    def killing(file, target):
        if target.endswith("step-000000004/state.safetensors"):
            s3.kill()
            patch.setitem(fsspec.config.conf, "treadle", {"timeout": 0.5, "outage": 0.1})
        upload(file, target)

    run, _ = summing(s3.address, keep=1)
    run.fit(steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(objects, "upload", killing)
        with pytest.raises(treadle.StorageError, match="Check the network.*Step 4 is not"):
            run.execute([treadle.Train(2), treadle.Checkpoint()])
    s3.start()
    run, total = summing(s3.address, keep=1)
    assert run.step == 2
    run.fit(steps=8)
    assert (compare.rows(s3.address), total.value.tolist()) == whole
    found = s3.client().find(f"{s3.address}/checkpoints")
    assert {name.split("/")[3] for name in found} == {"step-000000008"}


def test_a_clients_pause_before_a_retry_draws_no_number_from_a_step(s3):
    from botocore.retries.standard import ExponentialBackoff, RetryContext
    from botocore.retryhandler import delay_exponential

    summing(s3.address)
    before = random.getstate()
    assert delay_exponential("rand", 2, 1) != delay_exponential("rand", 2, 1)
    assert len({ExponentialBackoff().delay_amount(RetryContext(1)) for _ in range(2)}) == 2
    assert random.getstate() == before
