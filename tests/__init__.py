"""The tests, in folders that mirror the packages.

Import shared code from the repository's root, as in `tests.support.models`. This folder is never
on the path, where its `torch`, `jax` and `keras` could be taken for the libraries.
"""
