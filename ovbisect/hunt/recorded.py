"""A dump as a target. It answers for the one run that it holds, and for no experiment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ovbisect.dumps.record import Digits
from ovbisect.hunt.features import presume_lossy_features
from ovbisect.hunt.judge import Judge
from ovbisect.hunt.replay import Checked
from ovbisect.model.calls import Calls, Tensors
from ovbisect.model.graph import Port
from ovbisect.model.probe import Probe, Record, Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.numerics import tolerances
from ovbisect.numerics.metrics import Error, measure
from ovbisect.runtimes.runtime import Result, Runtime

_SHAKEN_RUNS = 3


@dataclass(frozen=True)
class Recorded(Runtime):
    calls: Calls = field(default_factory=Calls.of)
    record: Record = field(default_factory=lambda: Record(()))
    digits: Mapping[Port, Digits] = field(default_factory=dict)
    """For the tensors that come from text."""

    @property
    def held(self) -> set[Port]:
        return set(self.record.last)

    def start(self, probe: Probe, purpose: str, keep: bool = True, again: bool = False) -> Callable[[], Result]:
        return lambda: self._answer(probe)

    def _answer(self, probe: Probe) -> Result:
        numbers = {id(call): number for number, call in enumerate(self.calls)}
        is_this_run = probe.whole and not (self.properties or probe.constants) and set(probe.outputs) <= self.held
        if not is_this_run or not all(id(call) in numbers for call in probe.calls):
            return Unrunnable("threw", "build", "a dump can't be run again")
        ports = (*probe.outputs, *self.graph.outputs.values())
        calls = Calls(self.record.pick(numbers[id(call)] for call in probe.calls).calls).only(ports)
        return replace(self.record, calls=(calls.map(_shapes) if probe.shapes_only else calls).feeds)

    def excuse(self, judge: Judge, checked: Sequence[Checked]) -> tuple[list[Checked], list[str]]:
        """The segments, and the doubt if an excuse would take another run to prove."""
        checked = [self._with_lost_digits(judge, each) if each.is_faulty else each for each in checked]
        if judge.reference.other_file is not None:
            return checked, []
        checked, off = presume_lossy_features(self, judge.graph, self.record, checked)
        options = " ".join(f"-c {key}={value}" for key, value in off.items())
        doubt = f"The errors of {self.name} fit a lossy setting, and a dump can't prove that. Dump it with {options}."
        return checked, [doubt] if off else []

    def _with_lost_digits(self, judge: Judge, checked: Checked) -> Checked:
        """Shake the inputs by what printing did to them, and allow for how far the reference then moves."""
        judgement, port, calls = checked.judgement, checked.segment.output, checked.calls
        if judgement.tolerance is None or not any(each in self.digits for each in (port, *calls.last)):
            return checked
        variants = [calls, *(self._shaken(judge, calls, seed) for seed in range(_SHAKEN_RUNS))]
        answers = [judge.reference.compute_calls([port], each, "a segment, for its lost digits") for each in variants]
        results = [answer.last[port].load() for answer in answers if not isinstance(answer, Unrunnable)]
        actual = checked.tensors[port].load()
        if len(results) < len(answers) or any(each.shape != actual.shape for each in results):
            return checked
        moves = [measure(each, results[0], judgement.precision, median=True) for each in results[1:]]
        noise = Error(*(max(getattr(move, name) for move in moves) for name in ("rel_l2", "peak", "median")))
        tolerance, slack = judgement.tolerance.widened(noise), self.digits.get(port, Digits()).slack(results[0])
        if not tolerance.admits(measure(actual, results[0], judgement.precision, slack, median=True)):
            return checked
        blur = measure(results[0] + slack, results[0]).rel_l2
        widest = tolerances.up_to(tolerance.rel_l2 + blur)
        if any(error.size > tolerances.NOISE_MARGIN * widest.rel_l2 for error in checked.later):
            return checked
        nodes = (port.node,)
        excused = replace(judgement, status="healthy", tolerance=widest, excuse="digits", nodes=nodes, unexplained=None)
        return replace(checked, judgement=excused)

    def _shaken(self, judge: Judge, calls: Calls, seed: int) -> Calls:
        random = np.random.default_rng(seed)

        def shake(port: Port, tensor: Stored) -> Stored:
            if port not in self.digits or (values := tensor.load()).dtype.kind != "f":
                return tensor
            noise = self.digits[port].slack(values) * random.uniform(-1, 1, values.shape)
            return judge.pool.store(np.asarray(values + noise).astype(values.dtype))

        return calls.map(lambda call: {port: shake(port, tensor) for port, tensor in call.items()})


def _shapes(call: Tensors) -> Tensors:
    return {
        port: Stored("i64", (len(tensor.shape),), np.array(tensor.shape, np.int64).tobytes())
        for port, tensor in call.items()
    }
