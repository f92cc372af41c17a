"""The `ovserve` command. Each subcommand is a module here, with `configure` and `run`."""

import argparse
import asyncio
import inspect
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from ovserve.cli.model_flags import ovms_command
from ovserve.graph import GraphError
from ovserve.types import LoadError

COMMANDS = (
    *("serve", "chat", "check", "graph"),
    *("export", "pull", "add", "list", "remove"),
    *("devices", "tune", "bench"),
)
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(ovms_command([*(sys.argv[1:] if argv is None else argv)])) or 0
    except (LoadError, GraphError) as error:
        print(f"ovserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def _dispatch(words: Sequence[str]) -> int | None:
    named = bool(words) and not words[0].startswith("-")
    name, flags = (words[0], words[1:]) if named else ("serve", words)
    if name not in COMMANDS:
        raise LoadError(f"unknown command {name!r}. The commands are: {', '.join(COMMANDS)}.")

    # Only the chosen command is imported, which keeps the others' libraries out of the server.
    command = import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(
        prog=f"ovserve {name}" if named else "ovserve",
        description=command.__doc__,
        epilog=None if named else f"Commands, each with its own --help: {', '.join(COMMANDS)}.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ovserve {version('ovserve')}")
    command.configure(parser)
    outcome = command.run(parser.parse_args(flags))
    code: int | None = asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome
    return code
