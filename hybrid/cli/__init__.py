"""The `hybrid` command. Each subcommand is a module here that defines `command`."""

import atexit
import gc
import io
import logging
import os
import sys
from importlib import import_module
from typing import Any

import click

from hybrid.errors import HybridError

COMMANDS = (
    "classify",
    "explain",
    "review",
    "watch",
    "init",
    "fit",
    "evaluate",
    "audit",
    "verify",
    "reason",
    "import",
)


class LazyCommandGroup(click.Group):
    """Imports only the requested command, and prints user errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"hybrid.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except HybridError as error:
            click.echo(error, err=True)
            sys.exit(error.exit_status)
        except OSError as error:
            location = f"{os.fsdecode(error.filename)}: " if error.filename else ""
            click.echo(f"{location}{error.strerror or error}", err=True)
            sys.exit(1)


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hybrid-classifier")
def main() -> None:
    """An image classifier that follows your rules, shows its reasons and says "I don't know"."""
    # Importing torch creates a million long-lived objects; scanning them costs a third of a short run.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)
    # `reason` freezes the heap. A caller that outlives the command must be able to collect it again.
    click.get_current_context().call_on_close(gc.unfreeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Windows would write a pipe in its legacy code page
    logger = logging.getLogger("hybrid")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # torch's optimisers load it, and it reports frozen objects as leaks
        gc.freeze()
