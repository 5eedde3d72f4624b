"""Python's own documented functions, as data that needs no download.

    python examples/standard_library.py runs/functions

writes `train.jsonl` and `valid.jsonl` there, with each function's `code` and `summary`, for
examples/summaries.yaml. No package, summary or code is in both.
"""

import argparse
import ast
import json
import re
import sysconfig
import tokenize
import zlib
from pathlib import Path

NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
VALIDATION_ROWS = 256


def documented_functions(source):
    """Each one's first paragraph, name and code. The code has no prose left."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, DEFINITIONS)]
    documented = [(node, text) for node in nodes if (text := ast.get_docstring(node))]
    for node, _ in documented:
        node.body = node.body[1:]
    for node, text in documented:
        if node.body and not isinstance(node, ast.ClassDef):
            yield text.split("\n\n")[0], node.name, ast.unparse(node)


def modules(pattern="**/*.py"):
    """Each module's package and source."""
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.glob(pattern)):
        parts = path.relative_to(root).with_suffix("").parts
        if not NOT_THE_LIBRARY.intersection(parts):
            with tokenize.open(path) as file:
                # _pyio goes with io, and _collections_abc with collections.
                yield parts[0].removeprefix("_py").strip("_").partition("_")[0], file.read()


def split_of(package):
    return {0: "valid", 1: "test"}.get(zlib.crc32(package.encode()) % 7, "train")


def summaries(pattern):
    """Training and validation rows. A summary is the docstring's first sentence."""
    splits, seen = {"train": [], "valid": []}, set()
    for package, source in modules(pattern):
        rows = splits["valid" if split_of(package) == "valid" else "train"]
        for paragraph, _, code in documented_functions(source):
            summary = re.split(r"(?<=\.) ", " ".join(paragraph.split()))[0]
            if 3 <= len(summary.split()) <= 16 and seen.isdisjoint((summary, code)):
                rows.append({"code": code, "summary": summary})
            seen.update((summary, code))
    # Generating is slow, so validation takes a sample from all over its packages.
    splits["valid"].sort(key=lambda row: zlib.crc32(row["code"].encode()))
    del splits["valid"][VALIDATION_ROWS:]
    return splits


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", default="**/*.py", help="which of the library's files to read")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, rows in summaries(options.files).items():
        path = options.folder / f"{name}.jsonl"
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        print(f"Wrote {len(rows):,} functions to {path}.")


if __name__ == "__main__":
    main()
