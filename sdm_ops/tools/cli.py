"""The `sdm-ops` command."""

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from pathlib import Path

import torch

from .. import __version__
from ..runtime.device import KNOWN_CARDS
from . import bench, demo, info, inspect, recall
from .examples import EXAMPLES
from .recall.task import MAX_DISTANCE, MAX_FACTS

_Parser = argparse.ArgumentParser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _up_to(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if _positive(text) > most:
            raise argparse.ArgumentTypeError(f"expected at most {most}, got {text}")
        return int(text)

    return parse


_size = _up_to(inspect.MAX_OPTION)


def _check_result_file(parser: _Parser, flag: str, file: Path) -> None:
    """Before measuring, so that the work is not lost."""
    if file.is_dir() or not file.parent.is_dir():
        parser.error(f"{flag} expects a file in a directory that exists, got {file}")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        parser.error(f"{flag} expects a file that can be written, got {file}")


def _example_options(op: str) -> list[Parameter]:
    _draw, *parameters = signature(EXAMPLES[op].make).parameters.values()
    return [parameter for parameter in parameters if parameter.kind != Parameter.KEYWORD_ONLY]


def _add_inspect(command: _Parser) -> None:
    ops = command.add_subparsers(dest="op", required=True, metavar="OP")
    for op in (name for name in EXAMPLES if not name.startswith("_")):
        add = ops.add_parser(op, help="", allow_abbrev=False).add_argument
        add("--arch", choices=list(KNOWN_CARDS), default="sm_90", help="default: sm_90")
        add("--sms", type=_size, metavar="N", help="default: those of a large card")
        add("--plan", action="store_true", help="print the plan's steps, and compile nothing")
        for parameter in _example_options(op):
            flag = "--" + parameter.name.replace("_", "-")
            if parameter.name == "dtype":
                add(flag, choices=["bfloat16", "float16", "float32"], default="bfloat16")
            elif parameter.annotation is bool:
                add(flag, action="store_true")
            else:
                shown = parameter.default and "default: %(default)s"
                add(flag, type=_size, default=parameter.default, metavar="N", help=shown)


def _inspect(parser: _Parser, args: argparse.Namespace) -> bool:
    card = KNOWN_CARDS[args.arch]
    options = {option.name: getattr(args, option.name) for option in _example_options(args.op)}
    if "dtype" in options:
        options["dtype"] = getattr(torch, args.dtype)
    try:
        return inspect.run(args.op, card._replace(sms=args.sms or card.sms), options, args.plan)
    except (NotImplementedError, TypeError, ValueError) as error:
        parser.error(str(error))


def _make_empty_folder(folder: Path) -> None:
    """Before training, so that neither its work nor an earlier model is lost."""
    if not importlib.util.find_spec("transformers"):
        raise ValueError("--out needs transformers: install the extra `transformers`")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) or not os.access(folder, os.W_OK):
        raise ValueError(f"--out expects a folder that is new, or empty and writable, got {folder}")


def _demo(parser: _Parser, args: argparse.Namespace) -> bool:
    try:
        text = demo.read_text(args.text_file)
        if args.out:
            _make_empty_folder(args.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    demo.run(text, args.steps, args.out)
    return True


def _bench(parser: _Parser, args: argparse.Namespace) -> bool:
    cases = bench.select(args.family, args.case)
    if not cases:
        names = ", ".join(name for _, name in bench.select(args.family, ""))
        parser.error(f"no case has {args.case!r} in its name. The cases are: {names}")
    if args.json:
        _check_result_file(parser, "--json", args.json)
    if not torch.cuda.is_available():
        parser.error("bench needs a CUDA GPU, and PyTorch finds none")
    return bench.run(cases, args.json, args.sustained)


def _add_recall(command: _Parser) -> None:
    add = command.add_argument
    add("folder", type=Path, help="a saved causal model, with its tokenizer")
    for flag, most, default, meaning in (
        ("--distances", MAX_DISTANCE, recall.DISTANCES, "tokens between facts and questions"),
        ("--facts", MAX_FACTS, recall.FACTS, "numbers of facts"),
    ):
        shown = f"{meaning} (default: {' '.join(map(str, default))})"
        add(flag, type=_up_to(most), nargs="+", default=default, metavar="N", help=shown)
    shown = "prompts for each case (default: %(default)s)"
    add("--trials", type=_up_to(recall.MAX_TRIALS), default=recall.TRIALS, metavar="N", help=shown)
    add("--json", type=Path, default="recall.json", metavar="FILE", help="default: %(default)s")
    add("--chart", type=Path, default="recall.svg", metavar="FILE", help="default: %(default)s")


def _recall(parser: _Parser, args: argparse.Namespace) -> bool:
    if not importlib.util.find_spec("transformers"):
        parser.error("recall needs transformers: install the extra `transformers`")
    _check_result_file(parser, "--json", args.json)
    _check_result_file(parser, "--chart", args.chart)
    if args.json.resolve() == args.chart.resolve():
        parser.error(f"--json and --chart expect two files, got {args.json} twice")
    try:
        recall.run(args.folder, args.distances, args.facts, args.trials, args.json, args.chart)
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return True


def _parser() -> _Parser:
    parser = _Parser(prog="sdm-ops", description="GPU kernels for long-context language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("info", help="show versions, the GPU, and anything that is wrong")
    command.set_defaults(run=lambda parser, args: info.run())

    command = commands.add_parser("demo", help="train a small language model, and generate")
    command.set_defaults(run=_demo)
    add = command.add_argument
    add("text_file", nargs="?", type=Path, help="UTF-8 text (default: the Python manual)")
    add("--steps", type=_positive, help="training steps")
    add("--out", type=Path, metavar="FOLDER", help="save the model for transformers and vLLM")

    command = commands.add_parser("recall", help="measure how well a saved model recalls facts")
    command.set_defaults(run=_recall)
    _add_recall(command)

    command = commands.add_parser("bench", help="check and time the kernels on this GPU")
    command.set_defaults(run=_bench)
    add = command.add_argument
    add("family", nargs="?", choices=list(bench.FAMILIES), help="default: all")
    add("--case", default="", metavar="TEXT", help="only cases with TEXT in the name")
    add("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    add("--sustained", action="store_true", help="time each case after a second under its own load")

    command = commands.add_parser("inspect", help="describe an op's kernels, with no GPU")
    command.set_defaults(run=_inspect)
    _add_inspect(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `sdm-ops` with these arguments, or with those of the process.

    Returns:
        The exit status: 0, or 1 for a faulty kernel or installation.

    Raises:
        SystemExit: With status 2, for a command that is refused.
    """
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        succeeded = args.run(parser, args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0 if succeeded else 1
