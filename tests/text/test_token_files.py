import errno
import functools
import itertools
import multiprocessing
import operator
import os
import pickle
import signal
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.text import TokenFile, pad, token_file, write_tokens

SEQUENCES = [[5, 6, 7], [], [8], [100, 2]]
LETTERS = dict(enumerate("BbhiqddHIQ", 1))
NAMES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
FAIRSEQ_NAMES = {**NAMES, 9: "uint32", 10: "uint64"}


def index_bytes(lengths, offsets, code=4, *, version=1, count=None):
    header = struct.pack("<QBQ", version, code, len(lengths) if count is None else count)
    body = struct.pack(f"<{len(lengths)}i{len(offsets)}q", *lengths, *offsets)
    return b"MMIDIDX\0\0" + header + body


def pair(sequences=SEQUENCES, code=4):
    """The bytes of an index and of its tokens."""
    parts = [struct.pack(f"<{len(each)}{LETTERS[code]}", *each) for each in sequences]
    offsets = [0, *itertools.accumulate(map(len, parts))][:-1]
    return index_bytes([len(each) for each in sequences], offsets, code), b"".join(parts)


def megatron_pair(documents=(0, 2, 3, 4), modes=(), code=8):
    parts = [np.array(each, "<f4" if code == 7 else LETTERS[code]).tobytes() for each in SEQUENCES]
    offsets = [0, *itertools.accumulate(map(len, parts))][:-1]
    numbers = (1, code, 4, len(documents), *map(len, SEQUENCES), *offsets, *documents, *modes)
    index = struct.pack(f"<QBQQ4i4q{len(documents)}q{len(modes)}b", *numbers)
    return b"MMIDIDX\0\0" + index, b"".join(parts)


def put(path, index, tokens):
    path.with_suffix(".idx").write_bytes(index)
    path.write_bytes(tokens)
    return path


def listed(data):
    return [sequence.tolist() for sequence in data]


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


@pytest.mark.parametrize("code", LETTERS)
def test_every_type_code_is_read(tmp_path, code):
    data = TokenFile(put(tmp_path / "train.bin", *pair(code=code)))
    assert listed(data) == SEQUENCES
    assert (len(data), data.lengths.tolist()) == (4, [3, 0, 1, 2])
    assert data.dtype == np.dtype(LETTERS[code])
    assert data[0].dtype == (np.float64 if code in (6, 7) else np.int64)


@pytest.mark.parametrize("code", range(1, 9))
@pytest.mark.parametrize("modes", [(), (0, 1, 1, 0)])
def test_megatrons_files_are_read_with_its_own_type_codes(tmp_path, code, modes):
    data = TokenFile(put(tmp_path / "web.bin", *megatron_pair(modes=modes, code=code)))
    assert (listed(data), data.lengths.tolist()) == (SEQUENCES, [3, 0, 1, 2])
    assert data.dtype == np.dtype("f" if code == 7 else LETTERS[code])
    assert tuple(data.modes) == modes if modes else data.modes is None


@pytest.mark.parametrize(
    ("starts", "expected"),
    [
        ((0, 2, 4), [[5, 6, 7], [8, 100, 2]]),
        ((0, 3, 3), [[5, 6, 7, 8], [], [100, 2]]),
        ((0,), [[5, 6, 7, 8, 100, 2]]),
    ],
)
def test_megatrons_sequences_can_be_joined_into_its_documents(tmp_path, starts, expected):
    data = TokenFile(put(tmp_path / "web.bin", *megatron_pair(starts)), documents=True)
    assert listed(data) == listed(pickle.loads(pickle.dumps(data))) == expected
    assert data.lengths.tolist() == [len(each) for each in expected]


def test_a_megatron_index_that_is_cut_or_has_impossible_documents_is_named(tmp_path):
    index, tokens = megatron_pair()
    impossible = [megatron_pair(starts)[0] for starts in ((1, 4), (0, 5), (0, 3, 2))]
    for content in [*(index[:size] for size in range(len(index))), index + b"\0", *impossible]:
        with pytest.raises(treadle.StorageError, match="web.idx .*Copy both files again"):
            TokenFile(put(tmp_path / "web.bin", content, tokens))


@pytest.mark.parametrize("suffix", [".bin", ".mmap"])
def test_either_file_or_their_prefix_names_the_pair(tmp_path, suffix):
    put(tmp_path / f"train.de-en.de{suffix}", *pair())
    for ending in ("", ".idx", suffix):
        assert listed(TokenFile(f"{tmp_path}/train.de-en.de{ending}")) == SEQUENCES


def test_indexing_is_a_lists_and_gives_a_copy(tmp_path):
    data = TokenFile(put(tmp_path / "train.bin", *pair(code=5)))
    data[0][:] = 0
    assert (data[np.int64(0)].tolist(), data[-1].tolist()) == ([5, 6, 7], [100, 2])
    for outside in (4, -5):
        with pytest.raises(IndexError, match=f"train.bin has 4 sequences, and no {outside}"):
            data[outside]


def test_a_sequence_beyond_four_gigabytes_is_found(tmp_path):
    longest = 2**31 - 1
    path = put(tmp_path / "big.bin", index_bytes([longest, 2], [0, 4 * longest]), b"")
    with path.open("r+b") as file:
        file.seek(4 * longest)  # A hole, which takes no room on the disk.
        file.write(struct.pack("<2i", 7, 8))
    assert TokenFile(path)[1].tolist() == [7, 8]
    path.unlink()


@pytest.mark.parametrize("suffix", [".idx", ".mmap"])
def test_a_file_cut_at_any_byte_or_lengthened_is_named(tmp_path, suffix):
    path = put(tmp_path / "train.mmap", *pair())
    whole = path.with_suffix(suffix).read_bytes()
    for content in [*(whole[:size] for size in range(len(whole))), whole + bytes(4)]:
        path.with_suffix(suffix).write_bytes(content)
        with pytest.raises(treadle.StorageError, match=f"/train{suffix} .*Copy both files again"):
            TokenFile(path)


def test_a_change_to_any_byte_of_the_index_is_noticed(tmp_path):
    index, tokens = pair()
    for place in range(len(index)):
        changed = bytearray(index)
        changed[place] ^= 0x81
        with pytest.raises(treadle.StorageError, match="train.idx"):
            TokenFile(put(tmp_path / "train.bin", changed, tokens))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (index_bytes([6], [0], count=2**64 - 1), "38 bytes, and the 18,446,744,073,709,551,615"),
        (index_bytes([6], [0], count=2**40), "cut short or damaged"),
        (index_bytes([6], [0], version=2), "version 2"),
        (index_bytes([6], [0], code=11), "type code 11"),
        (index_bytes([7, -1], [0, 28]), "sequence 1 has the length -1"),
        (index_bytes([3, 3], [0, 8]), "starts at byte 8, and those before it end at byte 12"),
        (index_bytes([6], [0], code=8), "another index: it has 24 bytes, and train.idx .* 12"),
        (b"TNTIDX\0\0" + bytes(40), "lazy or cached.* mmap"),
        (b"version https://git-lfs", "not an index of tokens"),
    ],
)
def test_a_wrong_index_is_explained(tmp_path, index, message):
    with pytest.raises(treadle.StorageError, match=message):
        TokenFile(put(tmp_path / "train.bin", index, bytes(24)))


def test_a_missing_or_doubled_file_is_named(tmp_path):
    with pytest.raises(treadle.StorageError, match="no file .*train.bin or .*train.mmap"):
        TokenFile(tmp_path / "train")
    with pytest.raises(treadle.StorageError, match=r"no file \S*train.bin\. Pass"):
        TokenFile(tmp_path / "train.bin")
    put(tmp_path / "train.bin", *pair())
    put(tmp_path / "train.mmap", *pair())
    with pytest.raises(treadle.StorageError, match="Both .*train.bin and train.mmap"):
        TokenFile(tmp_path / "train")
    (tmp_path / "train.idx").unlink()
    with pytest.raises(treadle.StorageError, match="train.idx is missing"):
        TokenFile(tmp_path / "train.bin")


@pytest.mark.parametrize(
    ("suffix", "code"), [*((".mmap", c) for c in NAMES), *((".bin", c) for c in FAIRSEQ_NAMES)]
)
def test_the_writer_makes_the_formats_bytes(tmp_path, suffix, code):
    path = tmp_path / "new" / f"train.en{suffix}"
    given_as = [torch.tensor([5, 6, 7]), [], b"\x08", np.array([100, 0, 2], ">i2")[::2]]
    data = write_tokens(path, iter(given_as), dtype=FAIRSEQ_NAMES[code])
    assert (path.with_suffix(".idx").read_bytes(), path.read_bytes()) == pair(code=code)
    assert listed(data) == SEQUENCES
    assert visible(path.parent) == sorted(["train.en.idx", path.name])


@given(st.lists(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=4), max_size=7))
def test_any_sequences_come_back(tmp_path_factory, sequences):
    path = tmp_path_factory.getbasetemp() / "any.bin"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_file, "_CHUNK", 3)
        assert listed(write_tokens(path, sequences)) == sequences
    assert path.with_suffix(".idx").read_bytes() == pair(sequences)[0]


def test_writing_and_opening_keep_the_tokens_out_of_memory(tmp_path):
    write_tokens(tmp_path / "warm.bin", [[1]])
    tracemalloc.start()
    try:
        data = write_tokens(tmp_path / "train.bin", (np.full(4000, n) for n in range(1000)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.path.stat().st_size == 16_000_000
    assert peak < 1_000_000
    assert len(pickle.dumps(data)) < 1000


@pytest.mark.parametrize(
    ("name", "sequences", "dtype", "message"),
    [
        ("train.bin", [[1], [65536]], "uint16", "Sequence 1 has the id 65,536.* 0 to 65,535"),
        ("train.bin", [[-1]], np.uint8, "the id -1"),
        ("train.bin", [[1.5]], "int32", "Sequence 0 .* whole numbers"),
        ("train.bin", ["text"], "int32", "a str"),
        ("train.bin", [1, 2], "int32", "Sequence 0"),
        ("train.bin", [[[1], [2, 3]]], "int32", "not one row"),
        ("train.bin", [[1]], "float32", "dtype='float32'"),
        ("train.bin", [[1]], "small", "dtype='small'"),
        ("other.mmap", [[1]], "uint32", r"\.mmap file .* int64, uint16\.$"),
        ("train.mmap", [[1]], "int32", "take over the index of .*train.bin"),
        ("train", [[1]], "int32", r"must end in \.bin"),
    ],
)
def test_a_mistake_is_named_and_the_old_pair_stays(tmp_path, name, sequences, dtype, message):
    path = put(tmp_path / "train.bin", *pair())
    with pytest.raises(treadle.UsageError, match=message):
        write_tokens(tmp_path / name, sequences, dtype=dtype)
    assert listed(TokenFile(path)) == SEQUENCES
    assert visible(tmp_path) == ["train.bin", "train.idx"]


def test_the_generators_own_error_passes_through(tmp_path):
    with pytest.raises(FileNotFoundError, match="corpus.txt"):
        write_tokens(tmp_path / "train.bin", map(open, [tmp_path / "corpus.txt"]))
    assert visible(tmp_path) == []


def test_a_full_disk_is_reported_and_the_old_pair_stays(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = put(tmp_path / "train.bin", *pair())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(treadle.StorageError, match="write .*train.bin: No space left"):
        write_tokens(path, [[1]])
    assert listed(TokenFile(path)) == SEQUENCES


def test_a_second_writer_is_refused(tmp_path):
    def sequences():
        yield [1]
        with pytest.raises(treadle.StorageError, match="Another writer is making .*train.idx"):
            write_tokens(tmp_path / "train.bin", [[9]])
        yield [2]

    assert listed(write_tokens(tmp_path / "train.bin", sequences())) == [[1], [2]]


def test_a_kill_at_any_point_leaves_the_old_pair_the_new_one_or_an_error(tmp_path, launch):
    # As many tokens in both, so that one's index would fit the other's tokens.
    old, new = [[1, 2], [3]], [[4], [5, 6]]
    path, seen = tmp_path / "data" / "train.bin", []
    for point in itertools.count():
        write_tokens(path, old)
        assert visible(path.parent) == ["train.bin", "train.idx"]
        child = launch("kill_while_writing.py", path, point)
        status = child.wait()
        try:
            seen.append(listed(TokenFile(path)))
        except treadle.StorageError as error:
            assert "train.idx is missing" in str(error)
            seen.append(None)
        if status == 0:
            break
        assert status == -signal.SIGKILL, child.stderr
    assert [state for state, _ in itertools.groupby(seen)] == [old, None, new]


def test_a_reader_keeps_its_pair_when_it_is_replaced_and_a_new_worker_refuses(tmp_path):
    path = put(tmp_path / "train.bin", *pair())
    data = TokenFile(path)
    write_tokens(path, [[1]])
    assert listed(data) == SEQUENCES
    with pytest.raises(treadle.StorageError, match="train.bin was written again"):
        pickle.loads(pickle.dumps(data))


def test_a_pair_that_is_replaced_while_it_is_opened_is_refused(tmp_path, monkeypatch):
    path, read = put(tmp_path / "train.bin", *pair([[1, 2], [3]])), token_file._read_index

    def overtaken(*arguments):
        monkeypatch.undo()
        write_tokens(path, [[4], [5], [6]])
        return read(*arguments)

    monkeypatch.setattr(token_file, "_read_index", overtaken)
    with pytest.raises(treadle.StorageError, match="written again"):
        TokenFile(path)


def test_a_spawned_worker_reads_the_same(tmp_path):
    data = TokenFile(put(tmp_path / "train.bin", *pair()))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(operator.getitem, (data, 3)).tolist() == [100, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_token_file_feeds_token_batches(tmp_path, workers):
    sequences = [[n] * (1 + n % 4) for n in range(12)]
    data, seen = write_tokens(tmp_path / "train.mmap", sequences), []

    def step(batch):
        assert batch.size <= 8
        seen.extend(row[row >= 0].tolist() for row in batch)
        return {}

    collate = functools.partial(pad, value=-1)
    batches = treadle.TokenBatches(data, data.lengths, 8, collate=collate, workers=workers)
    treadle.Run(step, batches, sinks=[]).fit(epochs=1)
    assert sorted(seen) == sequences


def test_the_package_loads_no_framework(launch):
    assert launch.fresh("import_text.py") == "set()\n"
