"""The `shmloader` command.

Each command is a module of this package. Its docstring is its help, and it has three functions:
`configure(parser)` adds its arguments, `run(arguments)` returns a JSON-safe report, and
`describe(report)` puts that into words. A report with "errors" makes the command fail.
"""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from shmloader.errors import LoaderError

COMMANDS = ("demo", "info", "verify", "convert", "split", "tune")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    command = arguments.module
    try:
        report = command.run(arguments)
        print(json.dumps(report, indent=2) if arguments.json else command.describe(report), flush=True)
    except BrokenPipeError:  # as from `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (LoaderError, OSError, MemoryError) as error:
        return _fail(arguments.command, str(error) or type(error).__name__)
    except KeyboardInterrupt:
        return _fail(arguments.command, "interrupted", 128 + signal.SIGINT)
    if errors := report.get("errors"):
        return _fail(arguments.command, errors[0] + f" (and {len(errors) - 1} more)" * (len(errors) > 1))
    return 0


def _fail(command: str, message: str, status: int = 1) -> int:
    print(f"shmloader {command}:", *message.splitlines(), file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shmloader", description="Try shmloader, and look after its data files.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.set_defaults(module=module)
    return parser
