"""A backend, an allowance or a source of calls is added in one place, and the rest of ovbisect follows."""

import numpy as np
import pytest

from ovbisect import InputError
from ovbisect.hunt.driver import hunt as hunt_workload
from ovbisect.judge import table, tolerances
from ovbisect.judge.allowances import Bound, LocalAllowance, NoteText
from ovbisect.runtimes import engines
from ovbisect.runtimes.backend import Backend
from ovbisect.runtimes.pool import open_pool
from ovbisect.subject.opening import open_subject
from ovbisect.subject.options import options_from
from ovbisect.subject.workload import Workload
from reference_models import healthy, planting
from reference_models.builder import Builder
from reference_models.faults import FAULTS
from tests.helpers import blamed, hunt, needs_fault, note, save


class Toy(Backend):
    name = "toy"
    worker_role = "tests.extensions.toy_worker"
    is_reference = True

    def supports(self, node):
        return node.is_source or node.op in ("Add", "Tanh", "SoftPlus", "Log")


@pytest.fixture
def _with_toy(monkeypatch):
    monkeypatch.setattr(engines, "BACKENDS", [*engines.BACKENDS, Toy])


def log_of_softplus(shift, last="Tanh"):
    b = Builder()
    shifted = b.op("Add", "shift", b.input("x", b.normal(4, 16)), shift)
    return b.model(b.op("Log", "log", b.op("Softplus", "softplus", shifted)), b.op(last, "last", shifted)), b.inputs


@pytest.mark.usefixtures("_with_toy")
def test_a_toy_reference_passes_a_healthy_model_and_says_what_it_lacks():
    report = hunt(log_of_softplus(1.0)[0], reference="toy")
    assert (report.verdict, report.reference, report.coverage[0].nodes_checked) == ("pass", "toy", 4)
    lacking = hunt(log_of_softplus(1.0, "Sigmoid")[0], reference="Toy")
    assert (lacking.verdict, note(lacking, "unchecked").nodes) == ("inconclusive", ("last",))
    with pytest.raises(InputError, match="Did you mean toy"):
        hunt(log_of_softplus(1.0)[0], reference="tooy")


@pytest.mark.usefixtures("_with_toy")
def test_a_toy_reference_finds_a_real_fault():
    model, inputs = log_of_softplus(-20.0)
    needs_fault(model, inputs)  # the CPU's SoftPlus is 0 far below zero
    (finding,) = hunt(model, inputs=inputs, reference="toy").findings
    assert (finding.reference, "softplus" in finding.nodes, bool(finding.reproducer)) == ("toy", True, True)


def test_a_new_allowance_accepts_errors_up_to_its_bound_and_is_reported(monkeypatch):
    def is_a_product(sides):
        return any(sides.graph.nodes[index].op == "MatMul" for index in sides.segment.nodes)

    allowance = LocalAllowance(
        name="sloppy products",
        excuse="sensitive",
        note=NoteText("loss", "Products are sloppy in {count}, by up to {error}."),
        applies=is_a_product,
        bound=lambda sides: Bound(tolerances.up_to(0.002), sides.error),
    )
    monkeypatch.setattr(table, "ALLOWANCES", [*table.ALLOWANCES, allowance])
    original = healthy.transformer(1)

    def off_by(factor):
        return hunt(planting.scale_constant(original, "block0/value_const1", factor), reference_model=original)

    within = off_by(1.001)
    assert (within.verdict, note(within, "loss").text[:32]) == ("pass", "Products are sloppy in 1 segment")
    assert within.coverage[-1].smallest_fault_everywhere == 0.004
    assert blamed(off_by(1.01)) == [("model", ("block0/value",))]


def test_calls_can_come_from_outside(tmp_path):
    fault = FAULTS["pad_stale_value_second_call"]
    model, inputs = fault.build()
    needs_fault(model, inputs, fault.earlier_call)
    options = options_from({"device": "CPU", "precision": "f32", "locate_only": True})
    with open_pool(options.timeout, options.new_ledger()) as pool:
        subject = open_subject(engines.open_frontend(pool), save(model, tmp_path / "model.onnx"), options)
        calls = [{**inputs, **fault.earlier_call}] * 2 + [inputs]
        report = hunt_workload(subject, Workload.of_arrays(subject, [calls], origin="captured")).report
        with pytest.raises(InputError, match="Give each call every input"):
            Workload.of_arrays(subject, [[{"x": np.zeros(1)}]])
    assert [(finding.nodes, finding.when) for finding in report.findings] == [(("pad",), "call 3 of 3")]
    assert {each.origin for each in report.inputs} == {"captured"}
