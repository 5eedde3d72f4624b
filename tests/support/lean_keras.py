"""Importing this hides the packages that Keras loads only because they are installed.

They take over half of the time of `import keras`. It is for a process that tests one back end.
"""

import os
import sys

_OPTIONAL = {"IPython", "jax", "matplotlib", "pandas", "sklearn", "tensorflow"}

for _name in _OPTIONAL - {os.environ["KERAS_BACKEND"]}:
    sys.modules.setdefault(_name, None)
