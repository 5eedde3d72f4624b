"""The tests, in folders that mirror the packages.

A program that a test launches is a file in the `scripts` folder beside it.

Import shared code from the repository's root, as in `tests.support.models`. This folder is never
on the path, where its `torch`, `jax` and `keras` could be taken for the libraries.
"""
