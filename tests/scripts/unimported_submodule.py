"""Uses a submodule without importing it, and prints the error."""

import treadle

try:
    print(treadle.text)
except AttributeError as error:
    print(error)
