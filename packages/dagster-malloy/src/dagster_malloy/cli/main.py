"""The `dagster-malloy` command. Only the module of the chosen subcommand is imported."""

import argparse
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from dagster_malloy.cli.flags import UsageError
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.projects.defaults import project_defaults
from dagster_malloy.cli.wording import WORDING
from malloy_core.errors import MalloyError

_COMMANDS = (
    "build plan show describe impact validate test diff prune export ls compile build-manifest "
    "import-dbt"
)
_EPILOG = """\
examples:
  dagster-malloy validate
  dagster-malloy build --changed --env alice
  dagster-malloy show models --database shop.duckdb --query revenue

Exit codes: 0 success; 1 a fault in the models, a failed build or a stale manifest; 2 bad usage."""


def run_process() -> int:
    """Run the command as the whole of this process."""
    # A CI job that is cancelled sends this, and its statement should stop as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Loading makes many objects and keeps them, so frequent collections would find nothing.
    gc.set_threshold(100_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # The locale may lack a name's letters.
    code = main()
    gc.freeze()  # Spares the collection of everything at exit.
    return code


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    parsed = _parsed(words)
    try:
        with project_defaults(parsed):
            code: int | None = parsed.run(parsed)
        sys.stdout.flush()
    except UsageError as error:
        parsed.parser.error(str(error))
    except MalloyError as error:
        terminal.error(error.explain(error.wording or WORDING))
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code or 0


def _parsed(words: list[str]) -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="dagster-malloy",
        description="Build, check and inspect Malloy models.",
        epilog=_EPILOG,
        formatter_class=layout,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = _COMMANDS.split()
    chosen = [word for word in words[:1] if word in names]
    for name in chosen or names:
        module = import_module(f"{__package__}.commands.{name.replace('-', '_')}")
        text, heading, examples = (module.__doc__ or "").partition("\nexamples:")
        command = commands.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            epilog=heading.lstrip() + examples,
            formatter_class=layout,
        )
        command.set_defaults(run=module.run, parser=command)
        module.add_arguments(command)
    # Flags may stand between DIR and a name.
    return command.parse_intermixed_args(words[1:]) if chosen else parser.parse_args(words)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(version("dagster-malloy"))
        parser.exit()
