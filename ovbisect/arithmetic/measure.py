"""Running the probes on a device."""

from collections.abc import Collection
from dataclasses import replace

from ovbisect.arithmetic import cache
from ovbisect.arithmetic.probes import PROBES, ProbeModel
from ovbisect.arithmetic.reading import read
from ovbisect.errors import InputError
from ovbisect.model.calls import Calls
from ovbisect.model.ir_file import write_ir
from ovbisect.model.probe import Probe, Record
from ovbisect.numerics.arithmetic import Arithmetic, Family, Reading
from ovbisect.numerics.rounding import Array, widened
from ovbisect.runtimes.backend import Backend
from ovbisect.runtimes.variation import Variation


def measure(
    backend: Backend, engine: str, setup: Variation, claimed: str, families: Collection[Family], afresh: bool = False
) -> Arithmetic:
    """Returns how the device rounds in these families, with the properties and variables of `setup`.

    `afresh` runs the probes even if the cache has their readings, and renews those.
    """
    key = backend.identity(engine, setup)
    readings = []
    for family in PROBES:
        if family not in families:
            continue
        formats = None if afresh or key is None else cache.recall(f"{claimed} {key}", family)
        reading = Reading(family, formats) if formats else _probe(backend, engine, setup, family)
        # A failure or a wrong result may not last, so only a recognised arithmetic is kept.
        if key is not None and reading.formats and not formats:
            cache.keep(f"{claimed} {key}", family, reading.formats)
        readings.append(reading)
    return Arithmetic(claimed, tuple(readings))


def _probe(backend: Backend, engine: str, setup: Variation, family: Family) -> Reading:
    """Only we ask for a probe, so one that the device refuses is no fault. It merely allows nothing."""
    model = PROBES[family]()
    output = _run(backend, engine, setup, model, f"the probe of its {family}")
    if output is None or output.shape != model.output.shape:
        return Reading(family)
    return read(family, model.traces(output))


def _run(backend: Backend, engine: str, setup: Variation, model: ProbeModel, purpose: str) -> Array | None:
    pool, graph = backend.pool, model.program.graph(model.output)
    path = pool.new_file(".xml")
    write_ir(graph, path)
    try:
        runtime = backend.runtime(backend.read(path)(), engine, setup.properties)
    except InputError:  # an old release may lack the op
        return None
    runtime = replace(runtime, environment=setup.environment)
    values = dict(zip(graph.inputs, model.program.inputs, strict=True))
    call = {port: pool.store(values[name].array) for name, port in runtime.graph.inputs.items()}
    with pool.ledger.uncounted():
        record = runtime.run(Probe((), Calls.of(call), whole=True), purpose, keep=False)
    if not isinstance(record, Record):
        return None
    (port,) = runtime.graph.outputs.values()
    return widened(record.last[port].load())
