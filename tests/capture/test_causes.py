"""Why a program got wrong outputs, or crashed, where its calls are right when they are made again."""

import sys
from pathlib import Path

import pytest

import ovbisect
from ovbisect.capture.crashes import with_the_crash
from ovbisect.capture.reading import read_capture
from ovbisect.report.building import build_finding
from ovbisect.report.terminal import render
from tests.capture.programs import NATIVE_FIRST, PYTHON_FIRST, RECORDERS, judged

pytestmark = pytest.mark.slow
NOT_ON_WINDOWS = pytest.mark.skipif(sys.platform == "win32", reason="it protects memory with libc")


def _the_finding(report, cause, words):
    (finding,) = report.findings
    assert (report.verdict, finding.cause, finding.confirmed) == ("diverged", cause, True)
    assert (words in finding.text, "two calls use at once" in finding.text) == (True, False)
    # The summary has the program's error. The replay's is mere rounding.
    assert max(output.statistics.size for output in report.outputs) > 0.01
    return finding


@NATIVE_FIRST
def test_weights_that_change_after_the_compile(recorder):
    """As when convert_model shares them with a Keras model, which is then collected."""
    text = """
        x, weights = ops.parameter([4, 64], np.float32), normal(4, 64)
        shared = (ov if hasattr(ov, "op") else ov.runtime).op.Constant(weights, shared_memory=True)
        model, values = compiled(ov.Model([ops.multiply(x, shared)], [x])), normal(4, 64)
        for number in range(100):
            model(values)
            if number == 29:
                weights[:] = 3
    """
    finding = _the_finding(judged(text, recorder), "program", "the weights changed after the compile")
    assert (finding.when, "by call 31" in finding.text) == ("call 31", True)


@PYTHON_FIRST
def test_one_tensor_as_input_and_output(recorder):
    text = """
        x = ops.parameter([64, 64], np.float32, name="x")
        request = compiled(ov.Model([ops.transpose(x, [1, 0])], [x])).create_infer_request()
        request.set_input_tensor(tensor := ov.Tensor(normal(64, 64)))
        request.set_output_tensor(tensor)
        request.infer()
    """
    finding = _the_finding(judged(text, recorder), "program", "are one tensor")
    assert finding.confirmation.startswith("made again in that way")


@PYTHON_FIRST
def test_an_input_that_is_written_during_a_late_call(recorder):
    text = """
        y = x = ops.parameter([256, 256], np.float32, name="x")
        for _ in range(100):
            y = ops.tanh(ops.matmul(y, x, False, False))
        request = compiled(ov.Model([ops.add(y, x)], [x])).create_infer_request()
        for number in range(3):
            request.start_async([values := normal(256, 256) / 64], share_inputs=True)
            if number == 2:
                values *= -1
            request.wait()
    """
    report = judged(text, recorder, locate_only=True)
    assert _the_finding(report, "program", "the memory of x was overwritten").when == "call 3"


@NATIVE_FIRST
def test_a_model_cache_that_serves_old_weights(recorder):
    text = """
        compiled("dense.xml", CACHE_DIR="cache")
        (-np.fromfile("dense.bin", np.float32)).tofile("dense.bin")
        model = compiled("dense.xml", CACHE_DIR="cache")
        for _ in range(3):
            model(normal(2, 16))
    """
    _the_finding(judged(text, recorder, save="capture"), "history", "the model cache")
    # The blob of a saved capture is never run, so there the cache is only suspected.
    (finding,) = ovbisect.accuracy("capture").findings
    assert (finding.cause, finding.confirmed, "the cache may be stale" in finding.text) == ("history", False, True)


_CRASHING = """
    import ctypes, mmap, resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    x, memory = ops.parameter([256, 256], np.float32), mmap.mmap(-1, 2**18)
    y = x
    for _ in range(50):
        y = ops.tanh(ops.matmul(y, x, False, False))
    request = compiled(ov.Model([ops.add(y, x)], [x])).create_infer_request()
    output = np.frombuffer(memory, np.float32).reshape(256, 256)
    request.set_output_tensor(ov.Tensor(output, shared_memory=True))
    request.infer([normal(256, 256) / 64])
    def lose_the_output():
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(output.ctypes.data), 2**18, mmap.PROT_READ)
"""


@NOT_ON_WINDOWS
@RECORDERS
@pytest.mark.parametrize(
    "call", ["request.infer()", pytest.param("request.start_async(); request.wait()", marks=pytest.mark.exhaustive)]
)
def test_a_crash_in_openvino_is_a_finding_with_its_call(recorder, call):
    report = judged(f"{_CRASHING}    lose_the_output(); {call}", recorder, locate_only=True, save="capture")
    (finding,) = report.findings
    assert (report.verdict, finding.cause, finding.when, finding.confirmed) == ("diverged", "crash", "call 2", False)
    assert "the program died of SIGSEGV inside OpenVINO, in call 2" in " ".join(render(report).split())

    # Where the replay crashes too, its own finding tells of the program's death.
    capture = read_capture(Path("capture"))
    of_the_replay = build_finding("CPU", "crash", "CPU died while running the model")
    (both,) = with_the_crash(capture, *capture.models.values(), [of_the_replay], [])
    assert both.text == "the program died of SIGSEGV in call 2. Made again, CPU died while running the model"


@NOT_ON_WINDOWS
@RECORDERS
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("request.start_async(); ctypes.string_at(0)", "while call 2"),
        pytest.param("ctypes.string_at(0)", "was ended by SIGSEGV", marks=pytest.mark.exhaustive),
    ],
)
def test_a_crash_in_the_programs_own_code_is_a_gap(recorder, code, words):
    report = judged(f"{_CRASHING}    {code}", recorder, locate_only=True)
    assert (report.verdict, report.findings, words in report.doubts[0]) == ("inconclusive", (), True)
