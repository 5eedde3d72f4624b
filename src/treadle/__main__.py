"""The `treadle` program."""

import gc


def main() -> None:
    # Most of a short command's time goes to imports, which make many objects and no garbage.
    gc.set_threshold(200_000)
    from treadle.cli.main import app

    try:
        app(prog_name="treadle")
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
