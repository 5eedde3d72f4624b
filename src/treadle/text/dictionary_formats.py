"""The lines of fairseq's and NaturalCC's dictionary files."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from treadle.errors import StorageError, UsageError
from treadle.text.failures import reading

_OVERWRITE = " #fairseq:overwrite"
_TEXT_LINE = re.compile(rf"(.*)([ \t])(-?[0-9]{{1,30}})({_OVERWRITE})?")
# Not `splitlines`, which also breaks at characters that are symbols, such as U+2028.
_LINE_END = re.compile(r"\r\n?|\n")


class Entry(NamedTuple):
    """A line. One that `repeats` is taken as written, and may give an earlier symbol a new id."""

    symbol: str
    frequency: int
    repeats: bool = False
    separator: str = " "


@dataclass(frozen=True)
class Format:
    """`specials` are in the order of their ids. If `implied`, the file leaves them out."""

    specials: Mapping[str, str]
    special_count: int
    implied: bool
    parse: Callable[[str], Entry | None]
    line: Callable[[Entry], str]
    expected: str
    on_repeat: str

    def begins(self, start: bytes) -> bool:
        """Whether a file that starts so is of this format. Its last line may be cut short."""
        lines = start.decode("utf-8-sig", "replace").split("\n")
        return all(self.parse(line) for line in lines[:-1] or lines if line.strip())


def _parse_text(line: str) -> Entry | None:
    match = _TEXT_LINE.fullmatch(line.rstrip())
    return Entry(match[1], int(match[3]), bool(match[4]), match[2]) if match else None


def _text_line(entry: Entry) -> str:
    if re.search(r"[\r\n\ud800-\udfff]", entry.symbol):
        raise unwritable(entry.symbol, "holds a line break or half of a surrogate pair")
    return f"{entry.symbol} {entry.frequency}{_OVERWRITE * entry.repeats}"


def _parse_json(line: str) -> Entry | None:
    try:
        value = json.loads(line.strip())
    except (ValueError, RecursionError):
        return None
    fits = isinstance(value, list) and list(map(type, value)) == [str, int]
    return Entry(*value) if fits else None


def _json_line(entry: Entry) -> str:
    return json.dumps([entry.symbol, entry.frequency], ensure_ascii=False)


def unwritable(symbol: str, reason: str) -> UsageError:
    return UsageError(
        f"fairseq's format cannot store the symbol {symbol!r}, which {reason}. Leave it out, or "
        "make the dictionary with project='naturalcc'."
    )


FORMATS = {
    "fairseq": Format(
        specials={"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"},
        special_count=1,
        implied=True,
        parse=_parse_text,
        line=_text_line,
        expected="a symbol, a space and a count, as in: the 1024. If the file is NaturalCC's, "
        "end its name in .jsonl",
        on_repeat=f"Remove the line, or end it in{_OVERWRITE} to give the symbol a new id",
    ),
    "naturalcc": Format(
        specials={"pad": "[PAD]", "bos": "<s>", "eos": "</s>", "unk": "[UNK]"},
        special_count=2**31 - 1,
        implied=False,
        parse=_parse_json,
        line=_json_line,
        expected='a symbol and a count in JSON, as in: ["the", 1024]',
        on_repeat="Remove the line",
    ),
}


def project_of(path: Path) -> str:
    return "naturalcc" if path.suffix.lower() == ".jsonl" else "fairseq"


def doubtful(symbols: Collection[str]) -> set[str]:
    """The symbols whose outer white space may only be there to line up a text file's columns.

    It is meant if a symbol is nothing else, or if it is all that tells two symbols apart.
    """
    bare = {symbol.strip() for symbol in symbols}
    meant = "" in bare or len(bare) < len(set(symbols))
    return set() if meant else set(symbols) - bare


def read(path: Path, form: Format) -> list[Entry]:
    """The file's entries, in order, without the special symbols that it implies."""
    seen = dict.fromkeys(form.specials.values() if form.implied else (), "a special symbol")
    entries: list[Entry] = []
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        entry = form.parse(line)
        if entry is None or (entries and entry.separator != entries[0].separator):
            raise StorageError(
                f"{path}, line {number}: found {line[:80]!r}. Write {form.expected}."
            )
        if entry.symbol in seen and not entry.repeats:
            raise StorageError(
                f"{path}, line {number}: {entry.symbol!r} is already {seen[entry.symbol]}. "
                f"{form.on_repeat}."
            )
        seen[entry.symbol] = f"on line {number}"
        entries.append(entry)
    padded = doubtful(seen) if form is FORMATS["fairseq"] else ()
    for entry in entries:
        if entry.symbol in padded and not entry.repeats:
            raise StorageError(
                f"{path}, {seen[entry.symbol].removeprefix('on ')}: fairseq would read the symbol "
                f"{entry.symbol!r}, with its white space. Write '{entry.symbol.strip()} "
                f"{entry.frequency}' or, if the white space is meant, end the line in{_OVERWRITE}."
            )
    return entries


def _lines(path: Path) -> list[str]:
    with reading(path):
        content = path.read_bytes()
    try:
        return _LINE_END.split(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(error.object[: error.start].decode()))
        raise StorageError(
            f"{path}, line {number}: the text is not UTF-8. Save the file as UTF-8."
        ) from None
