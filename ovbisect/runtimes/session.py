"""Calls that are made one at a time, since each needs the outputs of the one before, or of another model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ovbisect.model.probe import Unrunnable, tensors_from_json, tensors_to_json
from ovbisect.numerics.rounding import Array
from ovbisect.runtimes.runtime import Runtime


@dataclass(frozen=True)
class Session:
    """The untouched model on a device of OpenVINO's. Its worker keeps it compiled until `close`."""

    runtime: Runtime

    def call(self, inputs: Mapping[str, Array], continues: bool) -> dict[str, Array] | Unrunnable:
        """With `continues`, the call finds the state that the one before it left."""
        runtime, graph = self.runtime, self.runtime.graph
        feeds = {port: runtime.backend.pool.store(inputs[name]) for name, port in graph.inputs.items()}
        answer = runtime.backend.worker(runtime).send(
            "call",
            source=runtime.backend.source(runtime.model),
            engine=runtime.engine,
            properties=dict(runtime.properties),
            inputs=tensors_to_json(feeds),
            continues=continues,
        )
        if isinstance(result := answer.get(), Unrunnable):
            return result
        outputs = {port: tensor.owned() for port, tensor in tensors_from_json(result).items()}
        # They are copied, since they outlast the pool's files.
        return {name: np.array(outputs[port].load()) for name, port in graph.outputs.items()}

    def close(self) -> None:
        self.runtime.backend.worker(self.runtime).send("end_calls").get()
