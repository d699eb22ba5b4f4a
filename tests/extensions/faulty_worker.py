"""OpenVINO with faults that real devices have shown, for machines that don't. FAULT chooses one."""

import itertools
import os

from ovbisect.model.probe import Probe
from ovbisect.runtimes.workers import openvino_calls, openvino_worker


class Actions(openvino_worker.Actions):
    def __init__(self, context):
        super().__init__(context)
        if os.environ["FAULT"] == "shared inputs":
            openvino_calls._feed = _with_stale_shared_inputs(openvino_calls._feed)
        if os.environ["FAULT"] == "unsteady once used":
            openvino_calls._feed = _unsteady_once_used(openvino_calls._feed)

    def run(self, source, engine, probe, trace=None):
        properties = Probe.from_json(probe).properties
        is_in_bf16 = properties.get("INFERENCE_PRECISION_HINT") == "bf16"
        if os.environ["FAULT"] == "crash in bf16" and is_in_bf16 and "SNIPPETS_MODE" not in properties:
            self._context.stage("compile")
            raise RuntimeError("the generated kernel has no such precision")
        return super().run(source, engine, probe, trace)


def _with_stale_shared_inputs(feed):
    """A request goes on reading the memory that was first shared with it."""
    used = []

    def faulty(request, cut, inputs, copies=False):
        if copies or not any(request is each for each in used):
            feed(request, cut, inputs, copies)
        used.append(request)

    return faulty


def _unsteady_once_used(feed):
    """After the first request that is fed twice, no two calls read quite the same inputs."""
    requests, factors = [], None

    def faulty(request, cut, inputs, copies=False):
        nonlocal factors
        if factors is None and any(request is each for each in requests):
            factors = itertools.count(1.25, 0.25)
        requests.append(request)
        factor = next(factors) if factors else 1
        feed(request, cut, [values * factor for values in inputs], copies)

    return faulty
