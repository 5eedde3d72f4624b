"""COMMANDS, as JSON: runs them, and prints their statuses and the frameworks imported."""

import json
import sys

from treadle.cli.main import app

statuses = [app(line, standalone_mode=False) or 0 for line in json.loads(sys.argv[1])]
print(set(statuses), {"torch", "jax", "keras", "tensorflow"} & set(sys.modules))
