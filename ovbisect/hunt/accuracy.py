"""A whole run: every device, and the verdict."""

import platform
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import ovbisect
from ovbisect.errors import InputError, OvbisectError
from ovbisect.hunt.comparison import compare_devices
from ovbisect.hunt.device import DeviceHunt
from ovbisect.hunt.explain.history import TRIES
from ovbisect.hunt.explain.settings import IN_F32, ignored
from ovbisect.hunt.handover.baked import Baked
from ovbisect.hunt.handover.publish import check_folder, publish
from ovbisect.hunt.observe import Observation, Observer
from ovbisect.hunt.options import Options
from ovbisect.hunt.reuse import Reuse
from ovbisect.hunt.sample import Outcome
from ovbisect.hunt.skips import refuse_idle_skips
from ovbisect.hunt.steps import steps_of
from ovbisect.hunt.subject import Subject, open_subject
from ovbisect.hunt.sweep import COPIES_OF_A_TENSOR
from ovbisect.hunt.taps import Unsteady
from ovbisect.interpreter.run import lacks
from ovbisect.model.graph import Layer
from ovbisect.model.probe import Record
from ovbisect.model.trace import Skip
from ovbisect.results import Cost, Note, Report, Verdict
from ovbisect.runtimes.pool import SIMULATED, Pool, open_pool
from ovbisect.runtimes.runtime import Ledger, Runtime


def hunt(path: Path, options: Options) -> Report:
    began = time.perf_counter()
    check_folder(options.out)
    ledger = Ledger(options.memory_limit // COPIES_OF_A_TENSOR, options.log)
    with open_pool(options.timeout, ledger) as pool:
        options.progress("Reading the model", 0, 0)
        subject = open_subject(pool, path, options)
        devices, observer = _devices(pool, options), Observer(subject)
        hunts, outcomes = [], []
        for device in devices:
            for each, outcome in _hunt_device(subject, observer, device):
                hunts.append(each)
                outcomes.append(outcome)

        faults = [fault for outcome in outcomes for fault in outcome.faults]
        findings = tuple(fault.finding for fault in faults)
        if any(fault.explanation for fault in faults) and pool.has_tried_filter and pool.filter_problem:
            text = f"The pass filter can't be used: {pool.filter_problem}. Only a group of passes can be named."
            subject.notes.append(Note("scope", text))
        doubts = tuple(doubt for outcome in outcomes for doubt in outcome.doubts)
        verdict: Verdict = "diverged" if findings else "inconclusive" if doubts else "pass"
        shown = next((each for each, outcome in zip(hunts, outcomes, strict=True) if outcome.faults), hunts[0])
        script, call = shown.seen.script, shown.shown_call
        run = script.run_of(call)
        odd_one_out, comparison = compare_devices(subject, list(zip(hunts, outcomes, strict=True)), call)
        report = Report(
            verdict,
            model=str(subject.model.path),
            reference=shown.seen.references[-1].label,
            findings=findings,
            notes=tuple(dict.fromkeys((*(note for outcome in outcomes for note in outcome.notes), *subject.notes))),
            doubts=doubts,
            outputs=tuple(output for each in hunts for output in each.outputs),
            layers=tuple(layer for outcome in outcomes for layer in outcome.layers),
            coverage=tuple(coverage for outcome in outcomes for coverage in outcome.coverage),
            inputs=script.lines[call if options.sequence else run.start].inputs,
            seed=options.seed,
            samples=script.lines[-1].sample + 1,
            sample=script.lines[call].sample,
            cost=Cost(ledger.compiles, ledger.probes, time.perf_counter() - began),
            environment={
                "ovbisect": ovbisect.__version__,
                **pool.versions,
                "numpy": np.__version__,
                "python": platform.python_version(),
                "platform": platform.platform(),
                "devices": {device: pool.devices.get(device, {}).get("name") for device in devices},
                "properties": options.properties,
            },
            losses=tuple(subject.losses),
            odd_one_out=odd_one_out,
            comparison=comparison,
            sequence=options.sequence,
            calls=len(run),
            call=call - run.start + 1,
            steps=tuple(step for each in hunts for step in steps_of(each)),
            reuse=tuple(each for outcome in outcomes for each in outcome.reuse),
        )
        return publish(report, faults, options.out)


def _devices(pool: Pool, options: Options) -> list[str]:
    present = [device for device in pool.devices if device.partition(".")[0] in ("CPU", "GPU")]
    # OpenVINO's names are upper case, and `-d cpu` can only mean one thing.
    given = (name.lower() if name.lower() in SIMULATED else name.upper() for name in options.devices)
    devices = list(dict.fromkeys(given)) or present or ["CPU"]
    for device in devices:
        if device not in SIMULATED:
            pool.check_settings(device, options.properties)
    return devices


def _hunt_device(subject: Subject, observer: Observer, device: str) -> list[tuple[DeviceHunt, Outcome]]:
    """16-bit noise hides small faults, so a device that computes in 16 bits is checked in f32 too."""
    options, target = subject.options, subject.target(device)
    options.progress(f"Running the model on {device}", 0, 0)
    if device in SIMULATED:
        return [_simulate(subject, observer, target)]
    first, outcome = _hunt_target(subject, observer, target, with_reuse=True)
    hunts, record = [(first, outcome)], first.seen.result
    Baked(subject, device, first.calls.last, partial(_rehunt, subject.pool, device)).settle(outcome.faults)
    subject.guilty_passes += [fault.finding.passes for fault in outcome.faults if fault.finding.passes]
    for key, used in ignored(options.properties, record).items() if isinstance(record, Record) else ():
        text = f"{key}={options.properties[key]} had no effect: {device} uses {used}."
        subject.notes.append(Note("scope", text, (), device))
    if isinstance(record, Record) and record.precision != "f32":
        exact = replace(IN_F32.on(subject.pool, first.seen.target), name=f"{device} in f32")
        known = {layer for fault in outcome.faults if fault.finding.cause != "precision" for layer in fault.layers}
        hunts.append(_hunt_target(subject, observer, exact, known))
        for fault in hunts[1][1].faults:
            fault.update(device=device)
    if subject.device_reference is not None and subject.device_reference.runtime.engine == device:
        text = f"{device} shares its faults with itself, so it was also checked against {subject.own.label}."
        subject.notes.append(Note("scope", text, (), device))
    return hunts


def _hunt_target(
    subject: Subject, observer: Observer, target: Runtime, known: Collection[Layer] = (), with_reuse: bool = False
) -> tuple[DeviceHunt, Outcome]:
    """Once its results are seen to change from run to run, the hunt starts again and repeats its probes."""
    device_hunt = DeviceHunt(subject, observer.observe(target), known)
    record = device_hunt.seen.result
    if with_reuse and isinstance(record, Record) and record.trace and subject.options.skip_pass:
        refuse_idle_skips(subject.graph, subject.skips, record.trace)
    reuse = Reuse(subject, observer, device_hunt) if with_reuse else None
    if reuse:
        device_hunt.meanwhile = reuse.begin
    try:
        outcome = device_hunt.run()
        if target.tries > 1:
            outcome.notes.append(_wobble_note(device_hunt.seen))
        elif reuse:
            reuse.finish(outcome)
    except Unsteady:
        subject.options.log(f"{target.name}: results change from run to run, so each probe is now repeated")
        return _hunt_target(subject, observer, replace(target, tries=TRIES), known)
    return device_hunt, outcome


def _wobble_note(seen: Observation) -> Note:
    size = f", by up to {seen.wobble:.1e}" if seen.wobble else ", though rarely"
    text = f"The outputs change from run to run{size}. The worst of {seen.target.tries + 1} runs was hunted."
    return Note("random", text, (), seen.target.name)


def _simulate(subject: Subject, observer: Observer, target: Runtime) -> tuple[DeviceHunt, Outcome]:
    """What the interpreter can't do is no fault of any device."""
    if lacked := sorted({node.op for node in subject.graph.nodes if lacks(node)}):
        raise InputError(f"{target.name} can't run this model: it lacks {', '.join(lacked)}. Use a real device.")
    seen = observer.observe(target)
    if not isinstance(seen.result, Record):
        raise OvbisectError(f"{target.name} {seen.result}. Use a real device.")
    text = (
        f"This is a simulation: the numpy reference, with each op rounded to {seen.result.precision}. No device ran. "
        "A real one fuses ops and has its own kernels, so it can do better or worse."
    )
    subject.notes.append(Note("scope", text, (), target.name))
    simulation = DeviceHunt(subject, seen)
    return simulation, simulation.run()


def _rehunt(pool: Pool, device: str, path: Path, options: Options, skips: Sequence[Skip]) -> Outcome:
    subject = open_subject(pool, path, options)
    subject.skips = tuple(skips)
    return _hunt_target(subject, Observer(subject), subject.target(device))[1]
