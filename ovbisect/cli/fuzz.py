"""`ovbisect fuzz`."""

from pathlib import Path
from typing import Any

import click

from ovbisect.cli import console
from ovbisect.cli.options import PATH, properties, shared
from ovbisect.cli.outputs import Command
from ovbisect.cli.reports import REPORTS, ReportFiles


@click.command(cls=Command)
@click.argument("model", type=PATH, required=False)
@click.option("-d", "--device", metavar="NAME", help="The target, such as GPU or CPU@2025.4.1. Default: CPU.")
@click.option("-r", "--reference", metavar="DEVICE", help="Report only what this one gets right, as CPU@2025.4.1.")
@click.option("--time", type=float, metavar="SECONDS", help="For new models. Default: 60, or no limit with --models.")
@click.option("--models", type=int, metavar="N", help="Stop after N models.")
@click.option("--seed", type=int, default=0, help="For the choice of models.")
@click.option("-o", "--out", type=PATH, metavar="DIR", help="A new folder, or an earlier campaign's to go on with.")
@click.option("-j", "--jobs", type=int, metavar="N", help="Work in N processes. Default: one for each core, up to 8.")
@click.option("--scheduler", metavar="ADDRESS", help="Work on a Dask cluster.")
@click.option("--replay", multiple=True, metavar="SEED", help="Try only the model of this seed; repeatable.")
@click.option("--unguided", is_flag=True, help="Chain single ops at random, with no patterns and no feedback.")
@click.option("--timeout", type=float, default=20.0, metavar="SECONDS", show_default=True, help="For one model.")
@shared("precision", "config", "input", "data-shape")
@click.option("-v", "--verbose", is_flag=True, help="Give each finding in full, and print each as it is found.")
@REPORTS
def fuzz(model: Path | None, verbose: bool, **options: Any) -> int:
    """Find faults of OpenVINO in small generated models, or in variations of the parts of MODEL."""
    from ovbisect import api

    files = ReportFiles(options)
    options["config"] = properties(options["config"])
    with console.progress_bar(not verbose) as progress:
        report = api.fuzz(model, progress=progress, log=console.log_line if verbose else None, **options)
    if not files.takes_stdout:
        console.print_report(report, verbose=verbose)
    files.write(report)
    return report.exit_code
