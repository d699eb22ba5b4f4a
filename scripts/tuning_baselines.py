"""PP-OCRv4's detector tuned to 5% in bf16, against two simple rules that keep as many layers in f32."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

import ovbisect
from ovbisect.check.baseline import Baseline
from ovbisect.check.check import Check
from ovbisect.check.first_runs import take_baseline
from ovbisect.interpreter.run import Interpreter, apply
from ovbisect.interpreter.walk import walk
from ovbisect.interpreter.weights import Weight, whole
from ovbisect.model.graph import Layer
from ovbisect.model.outputs import outputs_of
from ovbisect.model.probe import Changes, Record
from ovbisect.numerics.metrics import measure
from ovbisect.numerics.rounding import Array, round_to
from ovbisect.repair.saved import run_saved
from ovbisect.runtimes import engines
from ovbisect.runtimes.pool import open_pool
from ovbisect.runtimes.variation import Variation
from ovbisect.subject.generated import workload_from_options
from ovbisect.subject.opening import open_subject
from ovbisect.subject.options import options_from
from ovbisect.tuning.trials import error_of
from reference_models import public


def table(folder: Path) -> str:
    path, pictures = public.text_detector(folder), public.pictures_of_text(4)
    options = options_from({"inputs": pictures, "precision": "bf16"})
    with open_pool(options.timeout, options.new_ledger()) as pool:
        subject = open_subject(engines.open_frontend(pool), path, options)
        baseline = take_baseline(subject, subject.target("CPU"), workload_from_options(subject))
        if baseline.record.precision != "bf16":
            baseline = take_baseline(subject, subject.target("simulated:bf16"), baseline.workload)
        device = baseline.target.device
        report = ovbisect.tune(path, device=device, precision="bf16", inputs=pictures, out=folder / "tuned")
        assert report.tuning is not None
        by_snr, count = _by_own_noise(baseline), len(report.tuning.kept_in_f32)
        tuned = report.tuning.configurations[1]
        rows = [
            ("none", 0, _error_with(baseline, [])),
            (f"by tune, in {report.cost.seconds:.0f} s", count, max(tuned.error, tuned.held_out_error or 0)),
            ("those with the lowest SNR", count, _error_with(baseline, by_snr[:count])),
            ("the first", count, _error_with(baseline, sorted(by_snr)[:count])),
        ]
    wide, products = report.tuning.products
    found = tabulate(rows, (f"layers in f32, on {device}", "count", "worst error of 4 pictures"), floatfmt=".4f")
    return f"{found}\nThe tuned model runs {wide} of its {products} convolutions in f32."


def _by_own_noise(baseline: Baseline) -> list[Layer]:
    """The noisiest first. Each is computed alone in bf16, from exact operands."""
    graph, feeds, noise = baseline.graph, baseline.calls[0], dict[Layer, float]()
    exact = Interpreter(graph)

    def step(index: int, inputs: list[Array | Weight]) -> Sequence[Array | Weight]:
        node, results = graph.nodes[index], exact.step(index, inputs)
        if index not in graph.constant_nodes and node.outputs[0].element == "f32":
            operands = [round_to(x, "bf16") if x.dtype.kind == "f" else x for x in map(whole, inputs)]
            own = measure(round_to(apply(node, operands)[0], "bf16"), np.asarray(whole(results[0]))).size
            noise[node.layer] = max(own, noise.get(node.layer, 0))
        return results

    list(walk(graph, list(graph.outputs.values()), feeds, lambda port: feeds[port].load(), step))
    return sorted(noise, key=lambda layer: -noise[layer])


def _error_with(baseline: Baseline, layers: Sequence[Layer]) -> float:
    graph, pool = baseline.graph, baseline.subject.pool
    nodes = tuple(
        at
        for at, node in enumerate(graph.nodes)
        if node.layer in layers and at not in graph.constant_nodes and not node.is_source
    )
    record = run_saved(Check(baseline), Variation(changes=Changes(in_f32=nodes)), pool.new_folder() / "model.xml")
    assert isinstance(record, Record), record
    assert baseline.original is not None
    return error_of(baseline.subject.options, outputs_of(graph, record), baseline.original, "bf16")
