"""A fault in an If, a Loop or a TensorIterator is diagnosed in its body alone, and then placed in the model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from ovbisect.check.gathering import problems_in
from ovbisect.check.iterations import Visit, iteration_of, visits
from ovbisect.check.plan import check_target
from ovbisect.check.problems import CheckProblem, Crash, FaultyBody, FaultySegment
from ovbisect.diagnose.diagnosis import Candidates, Diagnosis, Explanation, Inside
from ovbisect.diagnose.lab import Lab
from ovbisect.model.bodies import BodyPlace, control_nodes, part_name
from ovbisect.model.calls import Calls
from ovbisect.results import Enclosure
from ovbisect.runtimes.variation import Variation, together

Diagnose = Callable[[Sequence[CheckProblem]], list[Diagnosis]]

MOST_ITERATIONS = 256
# These lie in a file, or between the model's calls, so the body alone can't show them.
_NOT_IN_A_BODY = ("conversion", "model", "history", "tolerance")


def look_inside(outer: Diagnosis, diagnose: Diagnose) -> list[Diagnosis]:
    """The faults in the bodies of a diagnosis's layers. If no body is wrong alone, the diagnosis stays as it is."""
    check = outer.check
    is_of_the_device = outer.cause == "crash" or (outer.segment is not None and _is_against_its_own_file(outer))
    if outer.cause in _NOT_IN_A_BODY or not is_of_the_device or not check.target.backend.can_rerun:
        return [outer]
    found: list[Diagnosis] = []
    for index in control_nodes(check.graph):
        if check.graph.nodes[index].layer in outer.layers:
            for visit in visits(check.baseline, index, *_wrong_calls(outer), MOST_ITERATIONS):
                found += _faults_of(visit, outer, diagnose)
    return found if _account_for(outer, [each for each in found if each.call == outer.call]) else [outer]


def diagnose_masked(problems: Sequence[FaultyBody], diagnose: Diagnose) -> list[Diagnosis]:
    """For the faults of one body that don't show in the outputs of its node."""
    check, inner_check = problems[0].check, problems[0].fault.check
    sweep, found = inner_check.sweeps[0], []
    faults = {each.fault.result.segment: each.fault for each in problems}
    numbers = {result.segment: number for number, result in enumerate(sweep.results, start=1)}
    segments = [FaultySegment(inner_check, sweep, fault.result, numbers[segment]) for segment, fault in faults.items()]
    for diagnosis in diagnose(segments):
        assert diagnosis.segment is not None
        fault = faults[diagnosis.segment.segment]
        outermost = fault.visits[0]
        number = next(at for at, each in enumerate(check.results, 1) if outermost.place.node in each.segment.nodes)
        outer = Diagnosis(check, "unknown", "", (outermost.owner.layer,), diagnosis.reference, segment_number=number)
        for visit, iteration in zip(reversed(fault.visits), reversed(fault.iterations), strict=True):
            diagnosis = _placed(diagnosis, replace(outer, masked=fault), visit, iteration)
        found.append(diagnosis)
    return found


def _is_against_its_own_file(diagnosis: Diagnosis) -> bool:
    sweeps = diagnosis.check.sweeps
    return not any(sweep.compares_files and sweep.reference.label == diagnosis.reference for sweep in sweeps)


def _wrong_calls(diagnosis: Diagnosis) -> tuple[Calls, list[int]]:
    """The tensors that the diagnosis's layers read, and the calls in which those layers are wrong."""
    result = diagnosis.segment
    if result is None:
        return diagnosis.check.calls, [len(diagnosis.check.calls) - 1]
    numbers, tolerance = [result.call], result.judgement.tolerance
    for number, error in enumerate(result.later, start=result.call + 1):
        if tolerance is not None and not tolerance.admits(error):
            numbers.append(number)
    return result.history.without([result.segment.output]), numbers


def _faults_of(visit: Visit, outer: Diagnosis, diagnose: Diagnose) -> Iterator[Diagnosis]:
    check = check_target(visit.baseline())
    # A body that fails alone says nothing of wrong numbers in its node.
    if bool(check.baseline.failure) == (outer.cause == "crash"):
        problems = problems_in(check)
        for inner in diagnose([each for each in problems if isinstance(each, FaultySegment | Crash)]):
            if inner.layers:
                yield _placed(inner, outer, visit, iteration_of(check.baseline, inner.call or 0))


def _account_for(outer: Diagnosis, inner: Sequence[Diagnosis]) -> bool:
    """A body alone can have a fault that it lacks in its node. Then what heals it leaves the node wrong."""
    if not inner:
        return False
    if outer.minimal is None or _first_proof(outer) is None:
        return True
    joint = together(filter(None, map(_first_proof, inner)))
    return Lab(outer.minimal).attempt(joint, "the node, with what heals its body").heals


def _first_proof(diagnosis: Diagnosis) -> Variation | None:
    """A pass is skipped everywhere, since a node may have another key in the body alone."""
    proofs = diagnosis.explanation.proofs if diagnosis.explanation else ()
    return next((each for each in proofs if not any(skip.node for skip in each.changes.skips)), None)


def _placed(inner: Diagnosis, outer: Diagnosis, visit: Visit, iteration: int) -> Diagnosis:
    """The outer diagnosis keeps its own layers, since the whole model's segments know only those."""
    owner = visit.owner
    number = None if owner.op == "If" else iteration + 1
    around = Enclosure(owner.layer.name, owner.layer.op, part_name(owner, visit.place.body), number)
    return replace(
        outer,
        cause=inner.cause,
        text=inner.text,
        call=visit.call,
        measured=inner.measured,
        is_reproduced=inner.is_reproduced,
        explanation=inner.explanation and _for_the_model(inner.explanation, visit.place),
        excess=None,
        stays_in_f32=inner.stays_in_f32,
        inside=Inside((around, *(inner.inside.enclosures if inner.inside else ())), inner.innermost),
    )


def _for_the_model(explanation: Explanation, place: BodyPlace) -> Explanation:
    """With variations of the body as variations of the model around it, where a body can have no extra output."""

    def moved(variations: Iterable[Variation]) -> Iterator[Variation]:
        for variation in variations:
            changes = variation.changes
            if not changes.extras and not changes.in_f32:
                barriers = tuple(each._replace(inside=(place, *each.inside)) for each in changes.barriers)
                yield replace(variation, changes=changes._replace(barriers=barriers))

    proofs, repairs = Candidates(moved(explanation.proofs)), Candidates(moved(explanation.repairs))
    return replace(explanation, proofs=proofs, repairs=repairs)
