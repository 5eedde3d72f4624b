"""PATH POINT: writes a token file, and is killed at that one of its reads, syncs and renames."""

import itertools
import os
import signal
import sys

from treadle.text import write_tokens

calls = itertools.count()


def fatal(fn):
    def call(*arguments):
        if next(calls) == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return fn(*arguments)

    return call


os.fsync, os.replace = fatal(os.fsync), fatal(os.replace)
write_tokens(sys.argv[1], map(fatal(list), [[4], [5, 6]]))
