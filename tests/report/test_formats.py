"""JSON, JUnit and Markdown, each read back by a parser of that format."""

import json
from dataclasses import replace
from pathlib import Path

import jsonschema
import junitparser
import msgspec
import pytest
from markdown_it import MarkdownIt

from ovbisect.errors import InputError
from ovbisect.report.json import to_json
from ovbisect.report.junit import to_junit
from ovbisect.report.markdown import to_markdown
from ovbisect.report.terminal import render, render_gate
from ovbisect.report.text import plain
from ovbisect.results import Report
from ovbisect.results.gate import EntryResult, GateReport
from reference_models import healthy
from scripts.schemas import FOLDER, schemas
from tests.helpers import accuracy_command, lone_ir, needs_release
from tests.report.conftest import NAMES

SAMPLE = json.loads((Path(__file__).parents[1] / "samples" / "report-v1.json").read_text())


def in_a_gate(report, count=1):
    entry = EntryResult(NAMES["conv"], NAMES["scale"], report.verdict, report=report, seconds=1)
    return GateReport(report.verdict, "suite.toml", "baseline.json", (entry,) * count)


def test_the_published_schemas_are_current():
    needs_release("0.19", "leaves empty defaults out of a schema", of=msgspec)
    assert {path.name: json.loads(path.read_text()) for path in FOLDER.iterdir()} == schemas()


def test_reports_fit_the_schema_and_damaged_ones_do_not(hostile):
    schema = schemas()["report.schema.json"]
    jsonschema.Draft202012Validator.check_schema(schema)
    validator, fields = jsonschema.Draft202012Validator(schema), json.loads(to_json(hostile))
    validator.validate(SAMPLE)
    validator.validate(fields)
    validator.validate(replace(hostile, findings=(replace(hostile.findings[0], own_error=float("nan")),)).to_dict())
    assert not validator.is_valid({**fields, "verdict": "fine"})
    assert not validator.is_valid({**fields, "outputs": [{**fields["outputs"][0], "rel_l2": "small"}]})
    assert not validator.is_valid({key: value for key, value in fields.items() if key != "findings"})


def test_a_report_is_read_back_whole(hostile):
    assert Report.from_dict(json.loads(to_json(hostile))) == hostile
    assert Report.from_dict(SAMPLE).findings[0].passes == tuple(SAMPLE["findings"][0]["passes"])
    for damaged in ({**SAMPLE, "schema_version": 2}, {**SAMPLE, "findings": [{}]}, {**SAMPLE, "outputs": [1]}):
        with pytest.raises(InputError):
            Report.from_dict(damaged)


def test_junit_has_a_case_for_each_device(hostile):
    (suite,) = junitparser.JUnitXml.fromstring(to_junit(hostile).encode())
    cpu, simulated = suite
    assert (suite.tests, suite.failures, suite.errors) == (2, 1, 0)
    assert (cpu.name.split()[-1], simulated.result) == ("CPU", [])
    assert plain(NAMES["scale"]) in cpu.result[0].message
    assert "MultiplyConvolutionFusion" in cpu.result[0].text

    unsure = replace(hostile, verdict="inconclusive", findings=(), doubts=("Nothing was compared.",))
    (suite,) = junitparser.JUnitXml.fromstring(to_junit(unsure).encode())
    assert [type(case.result[0]) for case in suite] == [junitparser.Error] * 2
    ((case,),) = junitparser.JUnitXml.fromstring(to_junit(in_a_gate(hostile)).encode())
    assert case.name == plain(NAMES["conv"])


@pytest.mark.parametrize("is_gate", [False, True])
def test_names_stay_text_in_markdown(hostile, is_gate):
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(text := to_markdown(in_a_gate(hostile) if is_gate else hostile))
    )
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} <= {"text", "strong_open", "strong_close", "html_inline"}
    assert {token.content for token in inline if token.type == "html_inline"} <= {"<br>"}
    assert not any(token.type == "html_block" for token in tokens)
    assert any(all(plain(name) in token.content for name in NAMES.values()) for token in inline)
    assert "<b>out|put</b> on CPU" in [token.content for token in inline]
    assert "http://" not in text
    assert ":smile:" not in text.replace("\\:", "")


def test_names_do_not_steer_a_terminal(hostile):
    for text in (
        render(hostile, layers=True),
        render_gate(in_a_gate(hostile)),
        to_junit(hostile),
        to_markdown(hostile),
    ):
        assert text.replace("\n", "").isprintable()


def test_a_summary_of_many_failures_fits_githubs_limit(hostile):
    text = to_markdown(in_a_gate(hostile, 2000))
    assert len(text.encode()) < 2**20
    assert "more entries failed" in text


def test_accuracy_writes_every_format_and_replaces_only_its_own_xml(tmp_path):
    model = lone_ir(healthy.cnn(), tmp_path)
    Path("junit.xml").write_text('<?xml version="1.0"?>\n<testsuites/>')
    run = accuracy_command(model, "--junit", "junit.xml", "--markdown", "-", "--html", "out/page.html")
    assert (run.status, run.out.splitlines()[0]) == (
        0,
        "## PASS: model.xml on CPU (f32) agrees with the reference (numpy).",
    )
    assert junitparser.JUnitXml.fromfile("junit.xml").tests == 1
    assert "Accumulated error" in Path("out/page.html").read_text("utf-8")

    other = tmp_path / "other.xml"
    other.write_bytes(model.read_bytes())
    assert "would replace" in accuracy_command(model, "--junit", other).err
    assert "one place" in accuracy_command(model, "--json", "-", "--markdown", "-").err
