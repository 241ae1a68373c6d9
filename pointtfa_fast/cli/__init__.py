"""The `pointtfa-fast` program. Each command's module is imported only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

PROGRAM = "pointtfa-fast"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: error: {message} (see {self.prog} --help)\n")


def _shots(text: str) -> int | None:
    if text == "all":
        return None
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; use a whole number from 1, or 'all'")
    return int(text)


def _add_eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        metavar="DATA",
        type=Path,
        help="an .npz, .safetensors or .pt file with support, support_labels, query, query_labels "
        "and perhaps text; a folder of .npy files with those names; or a cache folder",
    )
    add("--text", metavar="FILE", type=Path, help="the text classifier, [C, D]")
    add("--cache", metavar="NAME", help="which keys*.pt of a cache folder to use")
    add("--split", choices=["val", "test"], help="a cache folder's queries (test, if it has them)")
    add("--search", action="store_true", help="add a row for the best beta and alpha of a grid")
    add("--tune", action="store_true", help="add a row for settings chosen on the support set")
    add("--config", metavar="FILE", type=Path, help="the authors' YAML; options override it")
    add("--device", default="cpu", help="a torch device (cpu)")
    add("--json", action="store_true", help="print one JSON object in place of the report")
    # Settings that are not given keep Adapter's defaults.
    add = parser.add_argument_group("settings", argument_default=argparse.SUPPRESS).add_argument
    add("--shots", metavar="N|all", type=_shots, help="keys a class (16; all for a cache folder)")
    add("--select", choices=["kmeans", "random"], help="centroids or drawn rows as keys (kmeans)")
    add("--init", choices=["k-means++", "random"], help="K-means' start (k-means++)")
    add("--alpha", metavar="A", type=float, help="the cache term's weight (20)")
    add("--beta", metavar="B", type=float, help="the cache term's sharpness (10)")
    add("--tau", metavar="T", type=float, help="CQR's sharpness (100)")
    add("--logit-scale", metavar="L", type=float, help="the text term's weight (100)")
    add("--no-refactor", dest="refactor", action="store_false", help="no CQR: Tip-Adapter")
    add("--zero-shot-query", choices=["refactored", "raw"], help="for the text term (refactored)")
    add("--balance", action="store_true", help="weigh classes alike, whatever their sizes")
    add("--values", choices=["onehot", "ridge"], help="each key's votes (onehot)")
    add("--ridge-lambda", metavar="L", type=float, help="holds ridge values toward zero (0.1)")
    add("--ridge-text", metavar="S", type=float, help="the text that ridge takes as given (1)")
    add("--discriminant", metavar="W", type=float, help="the linear term's weight (0)")
    add("--shrinkage", metavar="S", type=float, help="of its covariance (0.1)")
    add("--precision", choices=["high", "highest"], help="of the logits (high)")
    add("--memory-limit", metavar="SIZE", help="such as 1GB; a larger cache streams from its file")
    add("--backend", metavar="B", help="a back end's name (auto)")
    add("--seed", metavar="N", type=int, help="for choosing keys (0)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="PointTFA: few-shot classification of embeddings.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(module=module)
        return own

    command("demo", "demo", "Classify generated point clouds, with no download.")
    command("doctor", "doctor", "Say which back ends work here, and why the others do not.")
    _add_eval(command("eval", "evaluate", "Report the accuracy on saved embeddings."))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status: int = import_module(f"{__name__}.{options.module}").run(options)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        print(f"{PROGRAM}: error: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
    return status
