"""Private: the `convprim` command."""

import argparse
import sys
from collections.abc import Sequence

import convprim
from convprim.cli import bench, benchdnn, benchdnn_flags, check, explain, info, refit, tune
from convprim.cli.report import show

COMMANDS = {
    "info": (info, "show the CPU, BLAS and GPU, and how to get what is missing"),
    "explain": (explain, f"show the plan for a problem such as {benchdnn.EXAMPLE}"),
    "check": (check, "compare every implementation on this machine with the reference"),
    "bench": (bench, "time sets or problems, checking each result"),
    "tune": (tune, "time the best few plans for sets or problems, and remember the quickest"),
    "refit": (refit, "fit the rates of the cost models to this GPU, and remember them"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check failed, and 2 on bad usage, a missing GPU or too little memory."""
    parser = argparse.ArgumentParser(prog="convprim", description="Fast convolution on the CPU and the GPU.")
    parser.add_argument("--version", action="version", version=f"convprim {convprim.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        module.add_arguments(command)
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if not words or words[0] not in COMMANDS:
            benchdnn_flags.reject("bench", words)
            words = words[words.index(parser.parse_args(words).command) :]  # usually this prints and exits
        name, *rest = words
        if name in ("bench", "explain", "tune"):
            benchdnn_flags.reject(name, rest)
        # Only a command's own parser can take positionals among its flags.
        args, (module, _) = commands.choices[name].parse_intermixed_args(rest), COMMANDS[name]
        return show(module.run(args), args.json, module.render)
    except (convprim.Error, MemoryError) as error:
        print(f"convprim: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        sys.stderr.close()  # else the interpreter complains when it flushes
        return 141
