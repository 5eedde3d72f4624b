"""Running the named parts of a comparison, each in a process of its own."""

import argparse
import multiprocessing
import sys
import time


def parser(module, description, names):
    def known(name):
        if name not in names:
            raise argparse.ArgumentTypeError(f"there is no {name!r}. Choose from {listed}.")
        return name

    listed = ", ".join(names)
    made = argparse.ArgumentParser(
        f"python -m {module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    made.add_argument("names", nargs="*", type=known, metavar="NAME", help=listed)
    return made


def run_each(function, names):
    """Thread counts and Keras's back end are fixed at import, and a peak of memory never falls."""
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        started = time.perf_counter()
        process = multiprocessing.get_context("fork").Process(target=function, args=(name,))
        process.start()
        process.join()
        print(f"\nThat took {time.perf_counter() - started:.0f} s.", flush=True)
        if process.exitcode:
            failed.append(name)
    if failed:
        sys.exit(f"These did not run to their end: {', '.join(failed)}. See the errors above.")
