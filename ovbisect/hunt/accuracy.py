"""A whole run: every device, and the verdict."""

import platform
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import ovbisect
from ovbisect.hunt.device import DeviceHunt
from ovbisect.hunt.explain.settings import ignored
from ovbisect.hunt.handover.baked import Baked
from ovbisect.hunt.handover.publish import check_folder, publish
from ovbisect.hunt.observe import Observer
from ovbisect.hunt.options import Options
from ovbisect.hunt.sample import Outcome
from ovbisect.hunt.skips import refuse_idle_skips
from ovbisect.hunt.subject import Subject, open_subject
from ovbisect.hunt.sweep import COPIES_OF_A_TENSOR
from ovbisect.model.probe import Record
from ovbisect.model.trace import Skip
from ovbisect.results import Cost, Note, Report, Verdict
from ovbisect.runtimes.pool import Pool, open_pool
from ovbisect.runtimes.runtime import Ledger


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
            inputs=shown.seen.calls[shown.hunted].inputs,
            seed=options.seed,
            samples=len(shown.seen.calls),
            sample=shown.hunted,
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
        )
        return publish(report, faults, options.out)


def _devices(pool: Pool, options: Options) -> list[str]:
    present = [device for device in pool.devices if device.partition(".")[0] in ("CPU", "GPU")]
    # OpenVINO's names are upper case, and `-d cpu` can only mean one thing.
    devices = list(dict.fromkeys(device.upper() for device in options.devices)) or present or ["CPU"]
    for device in devices:
        pool.check_settings(device, options.properties)
    return devices


def _hunt_device(subject: Subject, observer: Observer, device: str) -> list[tuple[DeviceHunt, Outcome]]:
    """16-bit noise hides small faults, so a device that computes in 16 bits is checked in f32 too."""
    options, target = subject.options, subject.target(device)
    options.progress(f"Running the model on {device}", 0, 0)
    first = DeviceHunt(subject, observer.observe(target))
    record = first.seen.result
    if isinstance(record, Record) and record.trace and options.skip_pass:
        refuse_idle_skips(subject.graph, subject.skips, record.trace)
    hunts = [(first, first.run())]
    Baked(subject, device, first.seen.calls[first.hunted].tensors, partial(_rehunt, subject.pool, device)).settle(
        hunts[0][1].faults
    )
    for key, used in ignored(options.properties, record).items() if isinstance(record, Record) else ():
        text = f"{key}={options.properties[key]} had no effect: {device} uses {used}."
        subject.notes.append(Note("scope", text, (), device))
    if isinstance(record, Record) and record.precision != "f32":
        exact = replace(
            target, name=f"{device} in f32", properties={**target.properties, "INFERENCE_PRECISION_HINT": "f32"}
        )
        known = {layer for fault in hunts[0][1].faults if fault.finding.cause != "precision" for layer in fault.layers}
        second = DeviceHunt(subject, observer.observe(exact), known=known)
        hunts.append((second, second.run()))
        for fault in hunts[1][1].faults:
            fault.update(device=device)
    if subject.device_reference is not None and subject.device_reference.runtime.engine == device:
        text = f"{device} shares its faults with itself, so it was also checked against {subject.own.label}."
        subject.notes.append(Note("scope", text, (), device))
    return hunts


def _rehunt(pool: Pool, device: str, path: Path, options: Options, skips: Sequence[Skip]) -> Outcome:
    subject = open_subject(pool, path, options)
    subject.skips = tuple(skips)
    return DeviceHunt(subject, Observer(subject).observe(subject.target(device))).run()
