"""`ovbisect demo`."""

import click

from ovbisect.cli import console


@click.command()
def demo() -> int:
    """Hunt a real OpenVINO fault in a small model."""
    from ovbisect.demo import run_demo

    with console.progress_bar() as progress:
        story, report = run_demo(progress)
    console.print_text(story + "\n")
    console.print_report(report)
    return 0
