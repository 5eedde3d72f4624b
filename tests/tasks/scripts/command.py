"""ARGUMENTS: the `treadle` program."""

from treadle.__main__ import main

main()
