"""`Dictionary`: symbols and their ids."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from treadle.core.arguments import whole_number
from treadle.errors import StorageError, UsageError, choices
from treadle.storage.checkpoint import commit
from treadle.storage.fs import files
from treadle.text import dictionary_formats as formats
from treadle.text.dictionary_formats import FORMATS, Entry
from treadle.text.failures import writing


class Dictionary:
    """Symbols with the ids that fairseq or NaturalCC gives them.

    The `project`'s four special symbols come first, then those of `counts` in their order.
    `symbols` and `counts` are indexed by id. `pad`, `bos`, `eos` and `unk` are ids, or None where
    a NaturalCC file lacks that symbol.
    """

    def __init__(
        self, counts: Mapping[str, int], *, project: Literal["fairseq", "naturalcc"] = "fairseq"
    ) -> None:
        if project not in FORMATS:
            raise UsageError(f"There is no project {project!r}. {choices(project, FORMATS)}")
        strings = isinstance(counts, Mapping) and all(isinstance(key, str) for key in counts)
        if not strings or not counts:
            raise UsageError(
                "counts must map one or more strings to their counts, as collections.Counter(words)"
                " does. To read a file, call Dictionary.load(path)."
            )
        entries = [
            Entry(symbol, whole_number(f"The count of {symbol!r}", count, least=0))
            for symbol, count in counts.items()
            if symbol not in FORMATS[project].specials.values()
        ]
        self._fill(project, [*_specials(project), *entries])

    def _fill(self, project: str, entries: list[Entry]) -> None:
        self.project = project
        self.symbols = tuple(entry.symbol for entry in entries)
        self.counts = tuple(entry.frequency for entry in entries)
        self._ids = {symbol: place for place, symbol in enumerate(self.symbols)}
        # fairseq keeps the first id for a special symbol's role, even if a line repeats it.
        roles = {
            role: self.symbols.index(symbol) if symbol in self._ids else None
            for role, symbol in FORMATS[project].specials.items()
        }
        self.pad, self.bos = roles["pad"], roles["bos"]
        self.eos, self.unk = roles["eos"], roles["unk"]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read NaturalCC's format if the name ends in `.jsonl`, and fairseq's otherwise."""
        path = files.as_path("A dictionary's path", path)
        project = formats.project_of(path)
        entries = formats.read(path, FORMATS[project])
        if not entries:
            raise StorageError(f"{path} holds no symbols. Copy or make the dictionary again.")
        loaded = cls.__new__(cls)
        loaded._fill(project, [*_specials(project) * FORMATS[project].implied, *entries])
        return loaded

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the project's own format. The file appears whole or not at all."""
        path = files.as_path("A dictionary's path", path)
        if formats.project_of(path) != self.project:
            name = "dict.txt" if self.project == "fairseq" else "dict.jsonl"
            raise UsageError(
                f"This dictionary is {self.project}'s, and {path.name} would be read as the other "
                f"project's, which has other special symbols. Use a name such as {name}."
            )
        text = "".join(f"{line}\n" for line in self._lines())
        if text.startswith("\ufeff"):
            first = self.symbols[len(_specials(self.project))]
            raise formats.unwritable(first, "would pass for a byte-order mark on the first line")
        files.refuse_other_kind(path, "a dictionary", FORMATS[self.project].begins)
        partial = commit.hidden(path)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                # Half of a surrogate pair has no UTF-8, and this writes JSON's escape for it.
                partial.write_bytes(text.encode(errors="backslashreplace"))
                files.sync(partial)
                os.replace(partial, path)
            finally:
                partial.unlink(missing_ok=True)

    def _lines(self) -> Iterator[str]:
        form, marked = FORMATS[self.project], formats.doubtful(self.symbols)
        for place, (symbol, count) in enumerate(zip(self.symbols, self.counts, strict=True)):
            if not form.implied or place >= len(form.specials):
                yield form.line(Entry(symbol, count, symbol in marked))
            marked.add(symbol)

    def encode(self, symbols: Iterable[str], *, eos: bool = False) -> NDArray[np.int64]:
        """The ids of a list of symbols, `unk` for unknown ones, and last `eos` if asked for."""
        if isinstance(symbols, str):
            raise UsageError("encode takes a list of symbols. Pass text.split() or list(text).")
        ids = [self._id(symbol) for symbol in symbols]
        if eos and self.eos is None:
            raise UsageError("This dictionary has no </s>. Leave out eos=True.")
        return np.array([*ids, self.eos] if eos else ids, np.int64)

    def _id(self, symbol: str) -> int:
        if not isinstance(symbol, str):
            raise UsageError(f"A symbol is a string, not {symbol!r}. For ids, call decode.")
        found = self._ids.get(symbol, self.unk)
        if found is None:
            raise UsageError(
                f"The dictionary has neither {symbol!r} nor [UNK]. Add one of them to its file."
            )
        return found

    def decode(self, ids: Iterable[Any]) -> list[str]:
        """The symbols of a list, array or tensor of ids, the special ones too."""
        places = [operator.index(each) for each in ids]
        for place in places:
            if not 0 <= place < len(self):
                raise UsageError(
                    f"The id {place} is not among the dictionary's 0 to {len(self) - 1}. "
                    "Use the dictionary that the tokens were made with."
                )
        return [self.symbols[place] for place in places]

    def __len__(self) -> int:
        return len(self.symbols)

    def __contains__(self, symbol: object) -> bool:
        return symbol in self._ids

    def __repr__(self) -> str:
        return f"<Dictionary of {len(self):,} symbols, {self.project}>"


def _specials(project: str) -> list[Entry]:
    form = FORMATS[project]
    return [Entry(symbol, form.special_count) for symbol in form.specials.values()]
