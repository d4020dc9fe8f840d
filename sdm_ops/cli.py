"""The `sdm-ops` command."""

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path

import torch

from . import __version__, bench, demo, inspection

__all__ = ["main"]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _size(text: str) -> int:
    if _positive(text) > inspection.MAX_OPTION:
        raise argparse.ArgumentTypeError(f"expected at most {inspection.MAX_OPTION}, got {text}")
    return int(text)


def _add_inspect(command: argparse.ArgumentParser) -> None:
    ops = command.add_subparsers(dest="op", required=True, metavar="OP")
    for op, call in inspection.CALLS.items():
        add = ops.add_parser(op, help="", allow_abbrev=False).add_argument
        add("--arch", choices=list(inspection.CARDS), default="sm_90", help="default: sm_90")
        add("--sms", type=_size, metavar="N", help="default: those of a large card")
        for name, parameter in inspect.signature(call).parameters.items():
            flag = "--" + name.replace("_", "-")
            shown = parameter.default and "default: %(default)s"
            if name == "dtype":
                add(flag, choices=["bfloat16", "float16", "float32"], default="bfloat16")
            elif parameter.annotation is bool:
                add(flag, action="store_true")
            else:
                add(flag, type=_size, default=parameter.default, metavar="N", help=shown)


def _inspect(args: argparse.Namespace) -> bool:
    card = inspection.CARDS[args.arch]
    options = {n: getattr(args, n) for n in inspect.signature(inspection.CALLS[args.op]).parameters}
    if "dtype" in options:
        options["dtype"] = getattr(torch, args.dtype)
    return inspection.run(args.op, card._replace(sms=args.sms or card.sms), options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sdm-ops", description="GPU kernels for long-context language models."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("demo", help="train a small language model, then serve it")
    command.add_argument(
        "text_file", nargs="?", type=Path, help="UTF-8 text (default: the Python manual)"
    )
    command.add_argument("--steps", type=_positive, help="training steps")

    command = commands.add_parser("bench", help="check and time the kernels on this GPU")
    command.add_argument("family", nargs="?", choices=list(bench.FAMILIES), help="default: all")
    command.add_argument(
        "--case", default="", metavar="TEXT", help="only cases with TEXT in the name"
    )
    command.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    _add_inspect(commands.add_parser("inspect", help="describe an op's kernels, with no GPU"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a faulty kernel, 2 for a command that is refused."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "demo":
        try:
            text = demo.read_text(args.text_file)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        demo.run(text, args.steps)
        return 0

    if args.command == "inspect":
        try:
            return 0 if _inspect(args) else 1
        except (NotImplementedError, TypeError, ValueError) as error:
            parser.error(str(error))

    cases = bench.select(args.family, args.case)
    if not cases:
        names = ", ".join(name for _, name in bench.select(args.family, ""))
        parser.error(f"no case has {args.case!r} in its name. The cases are: {names}")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json expects a file in a directory that exists, got {args.json}")
    if not torch.cuda.is_available():
        parser.error("bench needs a CUDA GPU, and PyTorch finds none")
    return 0 if bench.run(cases, args.json) else 1
