"""EXAMPLE [ARGUMENT...]: runs an example with `Rollback` in every `fit`. An alarm is an error."""

import runpy
import sys
import tempfile
from pathlib import Path

import treadle
from treadle.storage.rundir.journal import read_journal

make, fit = treadle.Run.__init__, treadle.Run.fit
scratch = tempfile.TemporaryDirectory()


def stored(run, *arguments, directory=None, **options):
    make(run, *arguments, directory=directory or tempfile.mkdtemp(dir=scratch.name), **options)


def watched(run, **options):
    result = fit(run, **options | {"recover": treadle.Rollback()})
    alarms = [each.describe() for each in read_journal(run.directory)]
    assert not alarms, alarms
    return result


treadle.Run.__init__, treadle.Run.fit = stored, watched
sys.argv = sys.argv[1:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
