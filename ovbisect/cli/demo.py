"""`ovbisect demo`."""

from pathlib import Path

import click

from ovbisect.cli import console


@click.command()
@click.option("-o", "--out", type=click.Path(path_type=Path), metavar="DIR", help="Default: a new ovbisect-out folder.")
def demo(out: Path | None) -> int:
    """Hunt a real OpenVINO fault in a small model."""
    from ovbisect.demo import run_demo

    with console.progress_bar() as progress:
        story, report = run_demo(progress, out)
    console.print_text(story + "\n")
    console.print_report(report)
    return 0
