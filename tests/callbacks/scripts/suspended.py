"""It waits, with a monitor that prints its ticks."""

import json
import os
import signal
import subprocess
import sys

from treadle.core import monitor

arguments = json.dumps([os.getpid(), 0.01, 1000, "The run", ""])
clock = subprocess.Popen([sys.executable, "-I", monitor.__file__, arguments], stdin=subprocess.PIPE)
signal.pause()
