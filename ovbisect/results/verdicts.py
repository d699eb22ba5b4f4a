"""The three verdicts. Only `ovbisect.evidence.decide` gives one."""

from typing import TYPE_CHECKING, Literal, NewType

if TYPE_CHECKING:
    # To mypy a plain string is no Verdict, and `lint-imports` lets only `decide` import the names below.
    Verdict = NewType("Verdict", str)
    PASS, DIVERGED, INCONCLUSIVE = Verdict("pass"), Verdict("diverged"), Verdict("inconclusive")
else:
    Verdict = Literal["pass", "diverged", "inconclusive"]
    PASS, DIVERGED, INCONCLUSIVE = "pass", "diverged", "inconclusive"
