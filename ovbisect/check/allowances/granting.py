"""Granting the allowances that need more than a segment's own tensors."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ovbisect.check.allowances.kinds import ContextAllowance, ProvenAllowance
from ovbisect.check.check import Check
from ovbisect.check.rerun import proven
from ovbisect.check.segment_results import SegmentResult, Sweep
from ovbisect.judge import ratios
from ovbisect.judge.allowances import Allowance, Bound
from ovbisect.model.segments import Segment
from ovbisect.runtimes.variation import Variation, together


class _Claim(NamedTuple):
    """A faulty segment that a lossy feature may explain."""

    result: SegmentResult
    allowance: ProvenAllowance
    bound: Bound


def grant_allowances(check: Check, sweep: Sweep, allowances: Sequence[Allowance]) -> Sweep:
    """The sweep after each of these allowances has had its turn, in order."""
    for share_a_run, neighbours in itertools.groupby(allowances, key=_only_sets_properties):
        if share_a_run:
            sweep = _prove(check, sweep, [each for each in neighbours if isinstance(each, ProvenAllowance)])
            continue
        for allowance in neighbours:
            if isinstance(allowance, ProvenAllowance):
                sweep = _prove(check, sweep, [allowance])
            elif isinstance(allowance, ContextAllowance) and allowance.applies(check, sweep):
                sweep = replace(sweep, results=allowance.grant(check, sweep, allowance))
    return sweep


def _only_sets_properties(allowance: Allowance) -> bool:
    return isinstance(allowance, ProvenAllowance) and not allowance.changes_weights


def _prove(check: Check, sweep: Sweep, allowances: Sequence[ProvenAllowance]) -> Sweep:
    """Run the model once without all these features, and excuse the segments which that heals."""
    if sweep.compares_files:  # the device's features were judged against its own file
        return sweep
    claims = _claims(check, sweep, allowances)
    proof = _joint_proof(check, list(claims.values()))
    if proof is None:
        return sweep
    if not check.target.backend.can_rerun:
        if proof.constants:
            return sweep
        # A recording can't run again. The verdict tells the user how to make one that proves this.
        return replace(_granted(sweep, claims), unproven={**sweep.unproven, **proof.properties})

    without = proven(check, proof, [claim.result for claim in claims.values()], sweep.reference)
    healed = {each.segment: claims[each.segment] for each in without.results if _heals(claims[each.segment], each)}
    if healed and not proof.constants:
        sweep = replace(sweep, outputs_without_features=without.baseline.actual)
    return _granted(sweep, healed)


def _heals(claim: _Claim, without: SegmentResult) -> bool:
    """Where the noise was not sized, it may be what made the error. Then that doesn't fall."""
    if claim.result.judgement.is_presumed and not ratios.is_clearly_below(
        without.judgement.size, claim.bound.error.size
    ):
        return False
    return without.is_healthy


def _claims(check: Check, sweep: Sweep, allowances: Sequence[ProvenAllowance]) -> dict[Segment, _Claim]:
    found = {}
    for allowance in allowances:
        for result in sweep.faulty:
            if allowance.applies(check, result):
                bound = allowance.bound(check, result)
                if bound.holds or allowance.finding:
                    found[result.segment] = _Claim(result, allowance, bound)
    return found


def _joint_proof(check: Check, claims: Sequence[_Claim]) -> Variation | None:
    proofs = []
    for allowance in dict.fromkeys(claim.allowance for claim in claims):
        suspects = [claim.result for claim in claims if claim.allowance is allowance]
        if proof := allowance.proof(check, suspects):
            proofs.append(proof)
    if not proofs:
        return None
    return replace(together(proofs), description=" and ".join(proof.words for proof in proofs))


def _granted(sweep: Sweep, claims: dict[Segment, _Claim]) -> Sweep:
    results = []
    for result in sweep.results:
        claim = claims.get(result.segment)
        results.append(result if claim is None else _excused(claim))
    return replace(sweep, results=results)


def _excused(claim: _Claim) -> SegmentResult:
    """Beyond its bound, an allowance names the cause and leaves the segment faulty."""
    bound = claim.bound
    judgement = replace(claim.result.judgement, allowance=claim.allowance, nodes=bound.nodes)
    if bound.holds:
        error = bound.error if bound.error.size > judgement.size else judgement.error
        judgement = replace(
            judgement,
            status="healthy",
            error=error,
            tolerance=bound.tolerance,
            unexplained=bound.error,
            is_presumed=False,
        ).capped(bound.error)
    return replace(claim.result, judgement=judgement)
