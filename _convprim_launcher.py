"""The `convprim` command. It stands outside the package so that it can report a failed import without a traceback."""

import sys


def main() -> int:
    try:
        from convprim import cli
    except ValueError as error:  # a bad CONVPRIM_NUM_THREADS
        print(f"convprim: {error}", file=sys.stderr)
        return 2
    return cli.main()
