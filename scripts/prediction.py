"""How well `simulated:f16` predicts a GPU: verdicts and places, on blocks at sizes around the end of f16."""

import statistics
from collections import Counter

import click
from tabulate import tabulate

import ovbisect
from reference_models import healthy, ranges

_SIZES = (2e4, 2e5, 5e6)
_DEVICES = ("GPU", "simulated:f16")


def _places(report: ovbisect.Report, device: str) -> set[str] | None:
    """The nodes of its first finding in f16; None if it has none."""
    return next((set(f.nodes) for f in report.findings if (f.device, f.precision) == (device, "f16")), None)


def _error(report: ovbisect.Report, device: str) -> float:
    return max(output.statistics.rel_l2 or 0 for output in report.outputs if output.device == device)


@click.command()
def main() -> None:
    models = {f"{name} at {size:.0e}": ranges.build(name, size) for name in ranges.BLOCKS for size in _SIZES}
    models |= {name: build() for name, build in healthy.HEALTHY.items()}
    outcomes, ratios = Counter[str](), []
    for name, model in models.items():
        report = ovbisect.accuracy(model, device=_DEVICES, precision="f16", locate_only=True)
        real, predicted = (_places(report, device) for device in _DEVICES)
        if real is None and predicted is None:
            outcome = "both pass"
            ratios.append(_error(report, _DEVICES[1]) / _error(report, _DEVICES[0]))
        elif real is None or predicted is None:
            outcome = "false warning" if real is None else "missed"
        else:
            outcome = "both fail, in the same segment" if real & predicted else "both fail, in different segments"
        outcomes[outcome] += 1
        click.echo(f"{name}: {outcome}", err=True)
    click.echo(tabulate(outcomes.most_common(), ("outcome", "models")))
    spread = f"{statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
    click.echo(f"Where both pass, predicted over real output error: median {spread}")


if __name__ == "__main__":
    main()
