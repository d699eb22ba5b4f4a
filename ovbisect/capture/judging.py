"""Every model of a capture, in one report."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ovbisect.capture.arguments import refuse_inputs
from ovbisect.capture.reading import Capture, Recorded, read_capture
from ovbisect.capture.replaying import Replay
from ovbisect.capture.scope import evidence_of_the_program
from ovbisect.capture.tokenizers import check_recorded_tokenizers
from ovbisect.evidence.types import Evidence, Gap, ScopeItem
from ovbisect.hunt.several import combined, own_folders, without_a_verdict
from ovbisect.model.files import short_name
from ovbisect.model.folders import TOKENIZER
from ovbisect.quoting import quoted
from ovbisect.results import Note, Program, Report, Skipped
from ovbisect.runtimes.pool import open_pool
from ovbisect.subject.options import Options
from ovbisect.words import counted

_NET = re.compile(rb'<net name="([^"]{1,80})"')
_LEARNED_LAYER = re.compile(rb'<layer [^>]*type="(?:MatMul|\w*Convolution\w*|\w*(?:Cell|Sequence))"')
# The ops of openvino-tokenizers that turn text into ids, or ids into text.
_TOKENIZING_LAYER = re.compile(rb'<layer [^>]*type="(?:\w+Tokenizer|\w+Detokenizer|VocabEncoder|VocabDecoder)"')
_MOST_OF_AN_ERROR = 120


def judge_capture(folder: Path, options: Options, is_live: bool = False, is_kept: bool = True) -> Report:
    refuse_inputs(options)
    capture, reports, skipped, unjudged = read_capture(folder), [], [], {}
    models, of_exports = _named(capture), list[Report]()
    with open_pool(options.timeout, options.new_ledger()) as pool, own_folders(options) as with_own_folder:
        for name, recorded in models.items():
            if why := _why_skipped(capture, recorded):
                skipped.append(Skipped(name, why))
            elif recorded.event.problem:
                reports.append(without_a_verdict(name, f"It was not recorded: {recorded.event.problem}."))
            elif _has_text(capture, recorded):
                unjudged[name] = "it takes or gives text, which ovbisect can't feed or compare"
            else:
                replay = Replay(pool, capture, recorded, with_own_folder(name, len(models)), is_live)
                report = replay.report(name)
                of_exports += replay.reports_on_the_export(f"{name} as exported")
                # Generated inputs can show why a compile failed. They can't pass a model that the program never ran.
                if recorded.used is None and not recorded.calls and not report.findings:
                    unjudged[name] = f"{_on_the_compile(recorded)}, and no fault was found in it"
                else:
                    reports.append(report)
        pool.reset(options.timeout, options.new_ledger())
        tokenizers = check_recorded_tokenizers(pool, models, skipped, options, is_live)
    # A tokenizer, or a model that the program never ran, is no part of the scope.
    scope = frozenset(ScopeItem("model", name) for name in models.keys() - {each.model for each in skipped})
    gaps = [
        Gap(f"{name} was not judged: {why}.", frozenset([ScopeItem("model", name)]), True)
        for name, why in unjudged.items()
    ]
    evidence = evidence_of_the_program(capture, reports) + Evidence(scope, gaps=tuple(gaps))
    skipped = [*tokenizers.skipped, *(Skipped(name, why) for name, why in unjudged.items())]
    every = [*reports, *of_exports, *tokenizers.reports]
    report = combined(str(folder) if is_kept else "the program", every, skipped, evidence, options.allow_unchecked)
    program = replace(
        program_of(capture, is_kept),
        calls_made=sum(models[each.model].calls_made for each in reports),
        has_an_exact_count=all(models[each.model].has_an_exact_count for each in reports),
        calls_judged=sum(len({(output.sample, output.call) for output in each.outputs}) for each in reports),
    )
    # Each model's own report shows its answers.
    return replace(report, notes=(*_notes(capture), *report.notes, *tokenizers.notes), answers=(), program=program)


def summary_of(folder: Path) -> Report:
    """For a capture that is only recorded. Nothing was compared, so it is no pass."""
    capture = read_capture(folder)
    listing = [
        Skipped(
            name,
            _why_skipped(capture, each)
            or each.event.problem
            or f"{len(each.calls):,} of {counted(each.calls_made, 'call')} recorded",
        )
        for name, each in _named(capture).items()
    ]
    doubt = f"Nothing was judged. For that, run `ovbisect accuracy {quoted(str(folder))}`."
    has_calls = any(each.calls for each in capture.models.values())
    evidence = Evidence(gaps=(Gap(doubt),)) if has_calls else evidence_of_the_program(capture, [])
    report = combined(str(folder), [], listing, evidence)
    return replace(report, notes=tuple(_notes(capture)), program=program_of(capture, is_kept=True))


def program_of(capture: Capture, is_kept: bool) -> Program:
    recorders = sorted({each.event.recorder for each in capture.models.values()})
    has_calls = any(each.calls for each in capture.models.values())
    folder = str(capture.folder) if is_kept else None
    return Program(tuple(capture.manifest.command), capture.manifest.exit_status, tuple(recorders), folder, has_calls)


def _named(capture: Capture) -> dict[str, Recorded]:
    """Compiles of the same model in the same way count as one."""
    merged: dict[object, Recorded] = {}
    for each in capture.models.values():
        merged.setdefault(each.identity, Recorded(each.event, each.used)).add(each)
    found: dict[str, Recorded] = {}
    for recorded in merged.values():
        own = _name_of(capture, recorded)
        names = itertools.chain([own], (f"{own} #{number}" for number in itertools.count(2)))
        found[next(name for name in names if name not in found)] = recorded
    return found


def _name_of(capture: Capture, recorded: Recorded) -> str:
    if recorded.event.source:
        return short_name(Path(recorded.event.source.replace("\\", "/")))
    match = _NET.search(capture.xml_of(recorded.event))
    return match[1].decode(errors="replace").replace("/", "_") if match else "a model"


def _has_text(capture: Capture, recorded: Recorded) -> bool:
    return b'precision="STRING"' in capture.xml_of(recorded.event)


def _why_skipped(capture: Capture, recorded: Recorded) -> str:
    xml = capture.xml_of(recorded.event)
    if _TOKENIZING_LAYER.search(xml) and not _LEARNED_LAYER.search(xml):
        return TOKENIZER
    if recorded.used is not None and not recorded.calls_made and not capture.damaged:
        return "the program compiled it, and never ran it"
    return ""


def _on_the_compile(recorded: Recorded) -> str:
    if not recorded.compile_error:
        return "its compile failed or never ended"
    return f"its compile failed ({recorded.compile_error.strip().splitlines()[-1].strip(' .')[:_MOST_OF_AN_ERROR]})"


def _notes(capture: Capture) -> Iterator[Note]:
    if any(each.event.recorder == "python" for each in capture.models.values()):
        text = (
            "The native recorder was not loaded, so Python's API was wrapped. Calls from C++ and GenAI were not seen."
        )
        yield Note("unchecked", text)
