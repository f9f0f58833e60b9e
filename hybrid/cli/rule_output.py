"""Writes the rule file that `init` or `import` generates."""

from pathlib import Path

import click

from hybrid.io.overwrite import check_overwrite
from hybrid.io.paths import write_atomically

output_option = click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A new file to write.  [default: standard output]",
)


def write_rule_text(text: str, path: Path | None) -> None:
    """Writes `text` to `path`, or to stdout for None. Raises `UsageError` if `path` has other content."""
    content = text.encode()
    if path is None:
        click.echo(content, nl=False)
    else:
        check_overwrite(
            path, lambda file: file.read() == content, "exists and may hold your edits", "--output"
        )
        write_atomically(path, content)
