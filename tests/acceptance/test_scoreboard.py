"""A sample of what `scripts/scoreboard` measures."""

import pytest

from scripts.scoring import conformance, location
from scripts.scoring.architectures import architectures
from scripts.scoring.score import Score, Setting


def shortfalls(scores):
    return [score for score in scores if not score.is_met]


def test_a_target_is_missed_if_nothing_was_measured():
    missed = [Score("none", 0, 0, most=0), Score("few", 97, 100, least=0.98), Score("many", 1, 100, most=0.005)]
    assert shortfalls([*missed, Score("enough", 98, 100, least=0.98), Score("no target", 0, 0)]) == missed


@pytest.mark.slow
def test_onnxs_node_tests(tmp_path):
    """Every 45th case is too few to hold one that the CPU gets wrong, so detection is left to the whole run."""
    setting = Setting(tmp_path, every=45)
    scores = [score for part in (conformance.reference, conformance.verdicts) for score in part(setting)]
    measured = [score for score in scores if score.target and score.of]
    assert len(measured) >= 3
    assert measured[0].of >= 20
    assert not shortfalls(measured)


@pytest.mark.download
def test_seeded_faults_in_minilm(download, tmp_path):
    planned = location.plan({"MiniLM": download("minilm")}, tmp_path)
    chosen = [next(each for each in planned if each.kind == kind) for kind in ("one wrong element", "swapped axes")]
    outcomes = [location.attempt(each) for each in chosen]
    assert [(each.beyond_rounding, each.nodes) for each in outcomes] == [(True, 1)] * 2, outcomes


@pytest.mark.download
@pytest.mark.pytorch
@pytest.mark.exhaustive
def test_a_model_type_is_exported_labelled_and_scored(tmp_path):
    scores = list(architectures(Setting(tmp_path, ops=("bert",))))
    assert [(score.hits, score.of) for score in scores if score.target] == [(0, 1), (0, 1), (1, 1)]
