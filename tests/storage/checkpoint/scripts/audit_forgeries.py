"""CHECKPOINT: opens it in each run under `forged`, and prints any import or call of code."""

import sys
from pathlib import Path

import treadle

from tests.support.models import noisy

WATCHED = ("import", "exec", "compile", "pickle.find_class", "os.system")

# Python looks for modules beside a script, and the planted one must be within reach.
sys.path.insert(0, str(Path.cwd()))
noisy(start_from="run")
sys.addaudithook(lambda event, arguments: event in WATCHED and print(event, arguments))
for folder in Path("forged").iterdir():
    try:
        noisy(start_from=folder / sys.argv[1])
    except treadle.StorageError:
        print("refused")
