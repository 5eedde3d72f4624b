import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.text import Dictionary

FAIRSEQ = "the 7\ncafé 3\n, 0\n"
NATURALCC = (
    '["[PAD]", 2147483647]\n["<s>", 2147483647]\n["</s>", 2147483647]\n["[UNK]", 2147483647]\n'
    '["the", 7]\n["café", 3]\n[",", 0]\n'
)
FILES = [("fairseq", "dict.txt", FAIRSEQ), ("naturalcc", "dict.jsonl", NATURALCC)]
ODD = [" ", "", "a b", "a ", " a", "\t", "\xa0", "\x0b", "\x0c", "\x1c", "\x85", "\u2028", "\u3000"]
ODD += ["a\u2029b", "\ufeff", "7", "7 7", "#fairseq:overwrite", "a #fairseq:overwrite", '"', "\\"]


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Dictionary.load(tmp_path / name)

    return load


def specials(dictionary):
    return dictionary.pad, dictionary.bos, dictionary.eos, dictionary.unk


def test_fairseq_implies_its_special_symbols(load):
    dictionary = load("dict.en.txt", FAIRSEQ)
    assert dictionary.symbols == ("<s>", "<pad>", "</s>", "<unk>", "the", "café", ",")
    assert dictionary.counts[4:] == (7, 3, 0)
    assert specials(dictionary) == (1, 0, 2, 3)
    assert (len(dictionary), "the" in dictionary, "a" in dictionary) == (7, True, False)


def test_naturalcc_lists_its_special_symbols(load):
    dictionary = load("code.dict.jsonl", NATURALCC)
    assert dictionary.symbols == ("[PAD]", "<s>", "</s>", "[UNK]", "the", "café", ",")
    assert specials(dictionary) == (0, 1, 2, 3)


def test_naturalcc_adds_no_special_symbol_that_its_file_lacks(load):
    dictionary = load("dict.jsonl", '["a", 2]\n["[PAD]", 1]\n')
    assert dictionary.symbols == ("a", "[PAD]")
    assert specials(dictionary) == (1, None, None, None)
    with pytest.raises(treadle.UsageError, match=r"neither 'b' nor \[UNK\]"):
        dictionary.encode(["a", "b"])
    with pytest.raises(treadle.UsageError, match="no </s>"):
        dictionary.encode(["a"], eos=True)


@pytest.mark.parametrize(("project", "name", "text"), FILES)
def test_a_new_dictionary_is_written_as_its_project_writes_it(tmp_path, project, name, text):
    counts = {"the": 7, "</s>": 5, "café": 3, ",": 0}
    Dictionary(counts, project=project).save(tmp_path / "new" / name)
    assert [(p.name, p.read_bytes()) for p in (tmp_path / "new").iterdir()] == [
        (name, text.encode())
    ]


@pytest.mark.parametrize(("project", "name", "text"), FILES)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n\n \t\n"),
        lambda text: text.replace("\n", " \t\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(" ", "\t"),
    ],
    ids=["mark", "crlf", "cr", "blank lines", "trailing space", "no last newline", "tabs"],
)
def test_a_file_from_another_editor_reads_the_same(load, project, name, text, change):
    plain, changed = load(name, text), load(name, change(text))
    assert (changed.symbols, changed.counts) == (plain.symbols, plain.counts)


@pytest.mark.parametrize("symbols", [["a", " b"], ["a ", "b"], [" a", "a"], [" ", " b"]])
def test_white_space_that_is_meant_survives_saving(tmp_path, symbols):
    Dictionary(dict.fromkeys(symbols, 1)).save(tmp_path / "dict.txt")
    assert list(Dictionary.load(tmp_path / "dict.txt").symbols[4:]) == symbols


def test_odd_symbols_are_read_as_written(load):
    dictionary = load("dict.txt", "".join(f"{symbol} 1\n" for symbol in ODD))
    assert list(dictionary.symbols[4:]) == ODD


@pytest.mark.parametrize(
    ("project", "name", "more"),
    [("fairseq", "dict.txt", []), ("naturalcc", "dict.jsonl", ["\n", "\r\n", "\ud800"])],
)
def test_odd_symbols_survive_saving(tmp_path, project, name, more):
    Dictionary(dict.fromkeys(ODD + more, 1), project=project).save(tmp_path / name)
    assert list(Dictionary.load(tmp_path / name).symbols[4:]) == ODD + more


@given(st.dictionaries(st.text(max_size=4), st.integers(0, 2**70), min_size=1, max_size=6))
def test_any_symbols_survive_in_naturalccs_format(tmp_path_factory, counts):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    made = Dictionary(counts, project="naturalcc")
    made.save(path)
    loaded = Dictionary.load(path)
    assert (loaded.symbols, loaded.counts) == (made.symbols, made.counts)


@pytest.mark.parametrize("symbol", ["a\nb", "\r", "\ud800", "\ufeffa"])
def test_a_symbol_that_fairseq_cannot_store_is_refused_and_the_old_file_stays(tmp_path, symbol):
    (tmp_path / "dict.txt").write_text("old 1\n")
    with pytest.raises(treadle.UsageError, match="cannot store the symbol .*naturalcc"):
        Dictionary({symbol: 1}).save(tmp_path / "dict.txt")
    assert (tmp_path / "dict.txt").read_text() == "old 1\n"


def test_an_overwritten_symbol_gets_a_new_id_and_keeps_its_role(load, tmp_path):
    text = "<unk> 9 #fairseq:overwrite\na 2\na 1 #fairseq:overwrite\n"
    dictionary = load("dict.txt", text)
    assert dictionary.encode(["<unk>", "a", "other"]).tolist() == [4, 6, 3]
    dictionary.save(tmp_path / "copy.txt")
    assert (tmp_path / "copy.txt").read_text() == text


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_symbols_are_encoded_and_decoded(load, kind):
    dictionary = load("dict.txt", FAIRSEQ)
    ids = dictionary.encode(["café", "new", "the"], eos=True)
    assert (ids.tolist(), ids.dtype) == ([5, 3, 4, 2], np.int64)
    assert dictionary.encode([]).tolist() == []
    assert dictionary.decode(kind([5, 3, 4, 2])) == ["café", "<unk>", "the", "</s>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dict.txt", "a 1\n\nb\n", "line 3: found 'b'"),
        ("dict.txt", "a\u2028b 1\r\nb\t2\n", r"line 2: found 'b\\t2'"),
        ("dict.txt", "one 100\ntwo  20\n", "line 2: .* 'two ', .* Write 'two 20'"),
        ("dict.txt", "\n\tone 1\n\ttwo 2\n", "line 2: .* Write 'one 1'"),
        ("dict.txt", "one\t\t1\n", "line 1: .* Write 'one 1'"),
        ("dict.txt", "one\xa0 1\n", "line 1: .* Write 'one 1'"),
        ("dict.txt", "a 1.5\n", "line 1: .* a space and a count"),
        ("dict.txt", "a 1\nb 1\na 2\n", "line 3: 'a' is already on line 1.*#fairseq:overwrite"),
        ("dict.txt", "<pad> 1\n", "line 1: '<pad>' is already a special symbol"),
        ("dict.txt", '["a", 1]\n', "line 1: .* end its name in .jsonl"),
        ("dict.txt", b"\xef\xbb\xbfa 1\n\xe9 1\n", "line 2: the text is not UTF-8"),
        ("dict.txt", "a 1\n".encode("utf-16"), "line 1: the text is not UTF-8"),
        ("dict.txt", "\n", "holds no symbols"),
        ("dict.jsonl", '["a", 1]\n["b", 1', "line 2: found"),
        ("dict.jsonl", '["a", 1]\n["a", 1]\n', "line 2: 'a' is already on line 1"),
        ("dict.jsonl", '{"a": 1}\n', "line 1"),
        ("dict.jsonl", '[1, "a"]\n', "line 1"),
        ("dict.jsonl", '["a", true]\n', "line 1"),
        ("dict.jsonl", '["a", 1, 2]\n', "line 1"),
    ],
)
def test_a_bad_file_is_named_with_its_line(load, name, content, message):
    with pytest.raises(treadle.StorageError, match=f"{name}.*{message}"):
        load(name, content)


def test_a_file_that_cannot_be_read_or_written_is_named(tmp_path):
    with pytest.raises(treadle.StorageError, match="read .*absent.txt: No such file"):
        Dictionary.load(tmp_path / "absent.txt")
    (tmp_path / "folder").mkdir()
    with pytest.raises(treadle.StorageError, match="write .*folder: Is a directory"):
        Dictionary({"a": 1}).save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Dictionary("dict.txt"), r"Dictionary.load\(path\)"),
        (lambda: Dictionary({}), "one or more strings"),
        (lambda: Dictionary({1: 1}), "one or more strings"),
        (lambda: Dictionary({"a": 0.5}), "The count of 'a'"),
        (lambda: Dictionary({"a": 1}, project="NaturalCC"), "fairseq, naturalcc"),
        (lambda: Dictionary({"a": 1}).save("dict.jsonl"), "such as dict.txt"),
        (lambda: Dictionary({"a": 1}, project="naturalcc").save("d.txt"), "such as dict.jsonl"),
        (lambda: Dictionary({"a": 1}).encode("a a"), r"text.split\(\)"),
        (lambda: Dictionary({"a": 1}).encode([4]), "call decode"),
        (lambda: Dictionary({"a": 1}).decode([5]), "id 5 .* 0 to 4"),
        (lambda: Dictionary({"a": 1}).decode([-1]), "id -1"),
    ],
)
def test_a_mistake_is_named(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(treadle.UsageError, match=message):
        call()
