import os
import tempfile
from pathlib import Path

import click

from scripts.scoring.conformance import lone, reference, verdicts
from scripts.scoring.location import location
from scripts.scoring.passes import passes
from scripts.scoring.real import real
from scripts.scoring.score import Setting

PARTS = {part.__name__: part for part in (reference, verdicts, lone, real, location, passes)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--every", type=click.IntRange(1), default=1, help="Take only every Nth case, for a quick sample.")
@click.option("--jobs", type=click.IntRange(1), default=min(os.cpu_count() or 1, 4), help="Hunts at a time.")
def main(parts: tuple[str, ...], every: int, jobs: int) -> None:
    """On the CPU in f32, through the public API. Default: every part. Exits with 1 if a target is missed."""
    all_met = True
    with tempfile.TemporaryDirectory() as folder:
        for name in parts or PARTS:
            for score in PARTS[name](Setting(Path(folder), every, jobs)):
                share = f"{score.hits / score.of:.1%}" if score.of else ""
                target = f"{score.target} {'met' if score.is_met else 'MISSED'}" if score.target else ""
                click.echo(f"{score.name:<76}{score.hits:>6,} of {score.of:<6,}{share:>7}  {target}".rstrip())
                for case in score.cases:
                    click.echo(f"      {case}")
                all_met &= score.is_met
    raise SystemExit(not all_met)


if __name__ == "__main__":
    main()
