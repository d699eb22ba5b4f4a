"""A replay in batches judges each segment as a replay in one piece does."""

import numpy as np
import pytest

from ovbisect.check import answers
from ovbisect.check.replay import replay
from ovbisect.check.tap_plan import tapped_run
from ovbisect.hunt.start import hunting
from ovbisect.subject.options import options_from
from reference_models import healthy
from tests.helpers import lone_ir

LAYERS, WIDTH = 8, 512
# The bytes of two layers' results.
TWO_SEGMENTS = 2 * 4 * WIDTH * 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A judge, the segments, their tensors and the log."""
    path, lines = lone_ir(healthy.dense_layers(LAYERS, WIDTH), tmp_path_factory.mktemp("answers")), []
    with hunting(path, options_from({"device": "CPU", "precision": "f32", "log": lines.append})) as finished:
        (check,) = finished.checks
        record = tapped_run(check.baseline, check.taps.kept).run()
        yield check.judge(), [result.segment for result in check.results], check.calls.plus(record.calls), lines


def with_values(judge, tensors, port, values):
    return tensors.plus([{port: judge.pool.store(values)}])


def test_batches_give_the_judgements_of_one_piece(run, monkeypatch):
    judge, segments, tensors, lines = run
    last = segments[-1].output
    tensors = with_values(judge, tensors, last, tensors.last[last].load() * np.float32(1.01))
    in_one_piece = replay(judge, segments, tensors)
    monkeypatch.setattr(answers, "_BATCH", TWO_SEGMENTS)
    lines.clear()
    in_batches = replay(judge, segments, tensors)
    assert [each.judgement for each in in_batches] == [each.judgement for each in in_one_piece]
    assert [each.is_faulty for each in in_batches] == [False] * LAYERS + [True]
    assert [line.split(" (")[0] for line in lines][-2:] == [
        "numpy: replay of segments 7 to 8 of 9",
        "numpy: replay of segment 9 of 9",
    ]


def test_a_segment_that_cannot_run_costs_no_other_its_check(run, monkeypatch):
    judge, segments, tensors, _ = run
    tensors = with_values(judge, tensors, segments[3].output, np.ones((4, WIDTH + 1), np.float32))
    monkeypatch.setattr(answers, "_BATCH", TWO_SEGMENTS)
    statuses = [each.judgement.status for each in replay(judge, segments, tensors)]
    assert statuses == ["healthy"] * 3 + ["faulty", "unchecked"] + ["healthy"] * 4


@pytest.mark.parametrize("batch", [TWO_SEGMENTS, 2**24])
def test_a_segment_that_is_asked_for_twice_shifts_no_answer(run, monkeypatch, batch):
    judge, segments, tensors, _ = run
    monkeypatch.setattr(answers, "_BATCH", batch)
    assert all(each.is_healthy for each in replay(judge, [segments[0], *segments, segments[3]], tensors))


def test_the_progress_counts_the_segments_of_all_batches(run, monkeypatch):
    judge, segments, tensors, _ = run
    steps = []
    monkeypatch.setattr(answers, "_BATCH", TWO_SEGMENTS)
    monkeypatch.setattr(judge.pool.ledger, "progress", lambda *step: steps.append(step))
    replay(judge, segments, tensors)
    assert [step[1:] for step in steps if step[0] == "Replaying on numpy"] == [(done, 9) for done in (0, 2, 4, 6, 8)]


def test_only_two_batches_lie_on_the_disk_at_once(run, monkeypatch):
    judge, segments, tensors, _ = run
    monkeypatch.setattr(answers, "_BATCH", TWO_SEGMENTS)
    sizes = {segment.output: tensors.last[segment.output].nbytes for segment in segments}
    before, most = set(judge.pool.folder.glob("*.tensor")), 0
    for _ in answers.answers_in_turn(judge.reference, list(sizes), sizes, tensors):
        most = max(most, sum(path.stat().st_size for path in set(judge.pool.folder.glob("*.tensor")) - before))
    in_float64 = 2 * TWO_SEGMENTS
    assert in_float64 <= most <= 2 * in_float64
