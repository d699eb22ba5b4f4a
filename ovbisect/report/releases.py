"""A bisection over releases in words."""

from ovbisect.report.text import Row
from ovbisect.results import Bisection
from ovbisect.words import counted


def where_it_changed(bisection: Bisection) -> str:
    first = bisection.bad if bisection.change == "broke" else bisection.good
    if bisection.undecided:
        return f"in one of OpenVINO {', '.join(bisection.undecided)} and {first}"
    return f"in OpenVINO {first}"


def bisection_rows(bisection: Bisection) -> list[Row]:
    good, bad = bisection.good, bisection.bad
    rows = (
        [("Last good", good), ("First bad", bad)]
        if bisection.change == "broke"
        else [("Last bad", bad), ("First good", good)]
    )
    tried = ", ".join(f"{each.release} {each.result}" for each in bisection.tried)
    rows += [
        ("Tried", f"{tried}; of {len(bisection.releases)} releases, with {counted(bisection.installs, 'install')}")
    ]
    for each in bisection.tried:
        rows += [(each.result.capitalize(), f"{each.release}: {each.reason}")] if each.reason else []
    return rows
