"""Run each argument as a command of `treadle`, in one process, since importing is slow."""

import sys

from treadle.cli.main import app

for command in sys.argv[1:]:
    assert not app(command.split(), standalone_mode=False)
