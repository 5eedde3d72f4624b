"""Reading a YAML file, and checking its values against annotations."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

import pytest

from treadle import UsageError
from treadle.tasks.checking import arguments, checked
from treadle.tasks.yaml_file import as_text, overridden, parse, parse_override, read_file


class Colour(enum.Enum):
    RED = 1


@dataclass(frozen=True)
class Optimizer:
    name: Literal["SGD", "AdamW"] = "SGD"
    lr: "float" = 0.1
    betas: tuple[float, float] = (0.9, 0.99)
    groups: dict[str, float] = field(default_factory=dict)

    def __post_init__(self):
        if self.lr < 0:
            raise ValueError("lr is negative")


FAST = Optimizer(lr=5.0)


class Shape(TypedDict, total=False):
    depth: int


def task(first: Optimizer, width: int, second: Optimizer | None = FAST): ...


def read(text, *overrides):
    values = overridden(parse(text.encode(), "file"), [*map(parse_override, overrides)])
    return arguments(values, task, "")


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("3e-4", float, 0.0003),
        ("3e-4", Any, 0.0003),
        ("1", float, 1.0),
        ("1e5", int, 100_000),
        ("10_000", int, 10_000),
        ("010", int, 10),
        ("no", bool, False),
        *((text, str, text) for text in ("no", "007", "2024-01-02", "1.10", "true", "1:30")),
        *((text, Any, text) for text in ("no", "007", "2024-01-02")),
        ("no", Literal["no", "yes"], "no"),
        ("16", Literal["bf16", "16"], "16"),
        ("8", str | int, 8),
        ("'8'", int | str, "8"),
        ("!!str 8", Any, "8"),
        ("auto", int | Literal["auto"] | None, "auto"),
        ("~", str | None, None),
        ("'null'", str | None, "null"),
        ("[1, 007]", list[str], ["1", "007"]),
        ("{1: 2}", dict[int, float], {1: 2.0}),
        ("a/b", Path, Path("a/b")),
        ("RED", Colour, Colour.RED),
    ],
)
def test_a_value_means_what_its_annotation_asks_for(text, kind, expected):
    value = parse(f"key: {text}".encode(), "file")["key"]
    for each in (value, parse_override(f"key={as_text(value)}")[1]):
        found = checked(each, kind, "key")
        assert found == expected and type(found) is type(expected)


def test_sections_take_their_defaults_then_the_file_then_the_command_line():
    text = "width: 1\nfirst: &a {name: AdamW, betas: [0, 1]}\nsecond: {<<: *a, name: SGD}"
    assert read(text, "first.lr=1e-3", "first.betas.1=.5", "first.groups={a.b: 2}", "width=2") == {
        "width": 2,
        "first": Optimizer("AdamW", 0.001, (0.0, 0.5), {"a.b": 2.0}),
        "second": Optimizer("SGD", 5.0, (0.0, 1.0)),
    }
    assert read("width: 1", "second=null") == {"width": 1, "first": Optimizer(), "second": None}
    assert parse_override("prefix=say: a #1") == ("prefix", "say: a #1")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("widht=1", "no setting widht. Did you mean 'width'"),
        ("second.beta=1", "no setting second.beta. Did you mean 'second.betas'"),
        ("first.name=adamW", "first.name must be .* Did you mean 'AdamW'"),
        ("first.lr=0,001", "first.lr must be a number, not '0,001'"),
        ("first.lr='1'", "first.lr must be a number, not '1'. Leave the quotes out"),
        ("second.betas=[1, x]", "second.betas.1 must be a number"),
        ("first.betas=[1]", "first.betas must be a list of 2, not a list of 1"),
        ("first=3", "first must be a section with the keys name, lr"),
        ("first.lr=-1", "first: lr is negative"),
        ("width=1.5", "width must be a whole number, not 1.5"),
        ("width=true", "width must be a whole number, not True"),
        ("width=null", "width must be a whole number, not null"),
        ("width", "'width' is not KEY=VALUE"),
    ],
)
def test_a_wrong_key_or_value_is_named_by_its_dotted_path(argument, message):
    with pytest.raises(UsageError, match=message):
        read("width: 1", argument)


def test_a_typed_dict_loses_no_misspelt_key():
    with pytest.raises(UsageError, match="Did you mean 'shape.depth'"):
        checked({"dept": 1}, Shape, "shape")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding):
    text = "---\r\n# é\r\na:\tcafé\t\r\n\r\nb:  \r\n  c: 1 # one\r\n---\r\n"
    (file := tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    assert read_file(file) == {"a": "café", "b": {"c": "1"}}


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a:\n  b: 1\n  b: 2", "line 3: a.b is given twice"),
        (b"a:\n\tb: 1", "line 2.* not tabs"),
        (b"a: 1\nb: caf\xe9 x", "line 2, is not text in UTF-8"),
        (b"a: !!python/object/apply:print [1]", "the tag !!python/object/apply:print"),
        (b"a:\xc2\xa01\nb: 2", "no-break spaces"),
        (b"a: &a [*a]", "no &a ends before it"),
        (b"a: 1\n---\na: 2", "a second document"),
        (b"a: {b: 1\nc: 2", "starts on line 1"),
        (LAUGHS.encode(), "past 10,000 values"),
        (b"a: " + b"[" * 100, "15 levels"),
        (b"#" * 2_000_000, "over 1 MB"),
        (b"", "holds no settings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_unclear_or_too_large_is_refused_with_the_cause(tmp_path, content, message):
    (file := tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_file(file)
