"""A campaign from its options to its Report."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ovbisect.errors import DiskFullError, InputError
from ovbisect.evidence.decide import decide
from ovbisect.fuzzing import coverage
from ovbisect.fuzzing import folder as folders
from ovbisect.fuzzing.campaign import Plan, Run
from ovbisect.fuzzing.cutting import write_pieces
from ovbisect.fuzzing.generator.pieces import steps_with_pieces
from ovbisect.fuzzing.generator.recipe import Recipe
from ovbisect.fuzzing.hunting import FOLDER, moved
from ovbisect.fuzzing.screen import Screen
from ovbisect.fuzzing.target import Target
from ovbisect.fuzzing.tasks import Task, perform_alone, perform_warm
from ovbisect.fuzzing.triage import CLEARED, SHARED
from ovbisect.model.files import short_name
from ovbisect.model.graph import Graph
from ovbisect.quoting import quoted
from ovbisect.repair.publish import check_folder
from ovbisect.report.building import build_report
from ovbisect.results import Cost, Note, Report
from ovbisect.results.fuzzing import Campaign
from ovbisect.runtimes import engines
from ovbisect.runtimes.engines.interpreter import Interpreter
from ovbisect.runtimes.farm import Farm, open_farm
from ovbisect.runtimes.machine import ONE_BLAS_THREAD
from ovbisect.runtimes.pool import Pool, open_pool
from ovbisect.scratch import temporary_folder
from ovbisect.subject.opening import open_subject
from ovbisect.subject.options import DEFAULT_TIMEOUT, Options
from ovbisect.words import counted, listed

GENERATED = "generated models"
# So many fill the compiles that they share, and take a few seconds. A task on a cluster must start its workers too.
_MODELS_IN_A_TASK, _MODELS_IN_A_COLD_TASK = 240, 600
_MOST_NAMED = 3


def fuzz(plan: Plan, model: Path | None, options: Options, jobs: int, scheduler: str | None) -> Report:
    """`options` are those for reading the user's model, and for telling of the progress."""
    began = time.perf_counter()
    check_folder(options.out)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(folders.held(options.out))
        state = folders.read_state(folder, _subject(plan.target, model))
        with open_pool(plan.target.timeout, options.new_ledger()) as pool:
            screen = _checked_screen(pool, plan.target, options)
            notes = _notes_on_the_filter(screen)
            gone = _catch_up(state, folder, screen)
            if model is not None:
                # A cluster's workers see the campaign's folder, and not this machine's temporary one.
                pieces = _pieces(pool, model, options, folder if scheduler else None)
                plan = replace(plan, pieces=stack.enter_context(pieces))
        for seed in plan.replay:
            Recipe.parse(seed, steps_with_pieces(plan.pieces))
        job = perform_alone if scheduler else perform_warm
        farm = stack.enter_context(open_farm(job, jobs, scheduler, ONE_BLAS_THREAD))
        run = Run(plan, folder, state, gone, options.progress, options.log, began)
        run.save()  # a folder without room is refused before the work
        is_interrupted = _work(run, farm, _MODELS_IN_A_COLD_TASK if scheduler else _MODELS_IN_A_TASK)
    return _report(run, model, notes, is_interrupted)


def _work(run: Run, farm: Farm[Task], models_in_a_task: int) -> bool:
    """Returns whether Ctrl-C ended it. However it ends, the campaign is saved if there is room for that."""
    try:
        try:
            run.work(farm, models_in_a_task)
        except KeyboardInterrupt:
            run.end_early("Ctrl-C ended the run")
            return True
        finally:
            run.save()
    except DiskFullError as error:
        raise DiskFullError(f"{error} {_what_is_kept(run)}") from error
    return False


def _what_is_kept(run: Run) -> str:
    """It names some suspects, since there may have been no room to save even those."""
    faults, suspects = counted(len(run.state.entries), "fault"), run.state.unhunted[:_MOST_NAMED]
    due = f" A hunt is still due for {listed(suspects)}." if suspects else ""
    return f"The campaign keeps {faults}.{due} Go on with -o {quoted(str(run.folder))}."


def _subject(target: Target, model: Path | None) -> str:
    engine, release = engines.split_device(target.device)
    settings = [f"{key}={value}" for key, value in sorted(target.options().properties.items())]
    words = [f"{engine}@{release}" if release else engine, *(["with", *settings] if settings else [])]
    if target.reference:
        words += ["against", target.reference]
    if model is not None:
        words += ["from", short_name(model)]
    return " ".join(words)


def _checked_screen(pool: Pool, target: Target, options: Options) -> Screen:
    """Raises InputError for a device, a release or a property that can't be used."""
    if target.reference and engines.named_reference(pool, target.reference):
        raise InputError(
            f"fuzz asks {target.reference} by itself, wherever it can. Give -r a device such as CPU@2025.4.1, "
            "or leave it out."
        )
    for device in filter(None, (target.reference, target.device)):
        if engines.is_simulation(engines.split_device(device)[0]):
            raise InputError(
                f"{device} runs none of OpenVINO's code, and so has none of its faults. Give a real device."
            )
        screen = target.screen(pool, device, options.announce)
        screen.screener.backend.validate(screen.screener.engine, screen.screener.properties, Graph([], {}, {}))
    return screen


def _notes_on_the_filter(screen: Screen) -> list[Note]:
    if (problem := screen.screener.filter_problem) is None:
        return []
    text = f"The pass filter can't be used: {problem}. So no matcher is counted, and faults are told apart by group."
    return [Note("scope", text)]


def _catch_up(state: folders.State, folder: Path, screen: Screen) -> set[str]:
    """Bring an earlier run's state up to date. Returns the names of its faults that no longer show."""
    gone = set()
    for entry in state.entries:
        entry.fault = replace(entry.fault, is_new=False)
        case = folders.case_of(folder, entry.fault)
        if case is not None and screen.one(case).kind == "right":
            gone.add(entry.fault.name)
    # What another build did with a kind of suspect says nothing of this one.
    is_same_build = state.release == screen.screener.version
    state.signatures = {each: name for each, name in state.signatures.items() if is_same_build and name not in gone}
    state.release = screen.screener.version
    return gone


@contextlib.contextmanager
def _pieces(pool: Pool, model: Path, options: Options, inside: Path | None) -> Iterator[Path]:
    options.progress("Cutting the model into pieces", 0, 0)
    pool.reset(DEFAULT_TIMEOUT, options.new_ledger())
    subject = open_subject(engines.open_frontend(pool), model, replace(options, devices=()))
    with temporary_folder(inside, ".pieces-") as folder:
        options.log(f"{short_name(model)} gives {counted(write_pieces(subject, folder), 'piece')}.")
        yield folder


def _on_the_variations(model: Path) -> Note:
    text = (
        f"These models are variations of pieces of {short_name(model)}, and their faults needn't be in it. "
        "To check the model itself, give it to `ovbisect accuracy`."
    )
    return Note("scope", text)


def _report(run: Run, model: Path | None, notes: list[Note], is_interrupted: bool) -> Report:
    plan, state, experience = run.plan, run.state, run.state.experience
    showing = [entry for entry in state.entries if entry.fault.name not in run.gone]
    findings = [moved(entry.finding, FOLDER, str(run.folder / entry.fault.folder)) for entry in showing]
    if model is not None:
        notes = [*notes, _on_the_variations(model)]
    campaign = Campaign(
        plan.target.device,
        run.precision,
        str(run.folder),
        tuple(entry.fault for entry in showing),
        tuple(sorted(run.gone)),
        state.models,
        run.outcomes["unsupported"],
        run.outcomes[CLEARED],
        run.outcomes[SHARED],
        experience.count(coverage.MATCHER),
        experience.count(coverage.PAIR),
        experience.count(coverage.KERNEL),
        round(run.share_of_hunts, 3),
        is_interrupted,
    )
    name, reference = GENERATED if model is None else str(model), plan.target.reference or Interpreter.name
    report = build_report(decide(run.accounts.evidence(findings, plan.target.device)), name, reference, notes=notes)
    environment = {"releases": {plan.target.device: state.release}, "properties": plan.target.options().properties}
    return replace(
        report,
        seed=plan.seed,
        cost=Cost(0, 0, run.seconds),
        environment=report.environment | environment,
        models_tried=run.models_tried,
        campaign=campaign,
    )
