"""What a capture holds. Both recorders must keep the same calls."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openvino as ov
import psutil
import pytest

import ovbisect
from ovbisect import InputError
from tests.capture.programs import RECORDERS, program, recorded, with_recorder
from tests.helpers import COMMAND, command, only_some


def kept(model):
    return [(call.event.number, call.event.why) for call in model.calls]


@RECORDERS
def test_it_holds_the_model_as_compiled_and_the_telling_calls(recorder):
    capture = recorded(
        """
        model = core.read_model("dense.xml")
        model.reshape([(1, 9), 16])
        steps = ov.preprocess.PrePostProcessor(model)
        steps.input().preprocess().scale(3.0)
        request = compiled(steps.build(), NUM_STREAMS="1").create_infer_request()
        for number in range(400):
            x = normal(3 if number in (200, 201) else 2, 16) * {100: 50, 150: 0, 300: np.nan}.get(number, 1)
            np.savez(f"{number}.npz", x=x, y=request.infer([x], share_inputs=number > 0)[0])
        """,
        recorder,
    )
    (model,) = capture.models.values()
    event = model.event
    assert (event.recorder, event.device, event.release) == (recorder, "CPU", ov.get_version())
    assert (event.properties["NUM_STREAMS"], event.source) == ("1", str(Path("dense.xml").absolute()))
    reasons = dict(kept(model))
    wanted = {0: "first", 1: "first", 100: "range", 150: "range", 300: "non-finite", 399: "last"}
    assert (wanted.items() <= reasons.items(), {200, 299} <= reasons.keys()) == (True, True)
    assert (sum(why != "history" for why in reasons.values()), model.calls_made, model.streams) == (24, 400, [])
    assert max(np.diff(sorted(reasons))) < 80
    assert [call.event.inputs[0].fed for call in model.calls[:2]] == ["copied", "shared"]
    for call in model.calls:
        own = np.load(f"{call.event.number}.npz")
        assert capture.tensor(call.event.inputs[0]).load().tobytes() == own["x"].tobytes()
        assert capture.read(call.result.outputs[0].data) == own["y"].tobytes()

    capture.write(event.weights, Path("weights.bin"))
    stored = ov.Core().read_model(capture.read(event.xml), Path("weights.bin").read_bytes())
    assert str(stored.input().partial_shape) == "[1..9,16]"
    again = ov.Core().compile_model(stored, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(np.load("0.npz")["x"])
    np.testing.assert_allclose(again[0], np.load("0.npz")["y"], rtol=1e-5)


@RECORDERS
def test_resets_writes_and_copies_of_the_state(recorder):
    capture = recorded(
        """
        model = compiled("stream.xml")
        request = model.create_infer_request()
        for number in range(19):
            if number in (2, 17):
                request.reset_state()
            if number == 18:
                request.query_state()[0].state = ov.Tensor(np.ones((1, 32), np.float32))
            if number == 10:
                np.save("state.npy", request.query_state()[0].state.data)
            request.infer([normal(1, 32)])
        """,
        recorder,
    )
    (model,) = capture.models.values()
    assert [call.event.step for call in model.calls] == [0, 1, *range(8), *range(7), 0, 0]
    (resumed,) = (call.event for call in model.calls if call.event.is_resumed)
    assert (resumed.index, capture.read(resumed.state_writes["hidden"].data)) == (10, np.load("state.npy").tobytes())
    (written,) = model.calls[-1].event.state_writes.values()
    assert (capture.tensor(written).load() == 1).all()


@RECORDERS
def test_threads_queues_and_child_processes_are_seen_and_weights_are_stored_once(recorder):
    capture = recorded(
        """
        import subprocess
        weights = ops.constant(normal(512, 512))
        x = ops.parameter([1, 512], np.float32)
        model = compiled(ov.Model([ops.matmul(x, weights, False, False)], [x]))
        if sys.argv[1:]:
            model(np.full((1, 512), 9, np.float32))
            sys.exit()
        subprocess.run([sys.executable, "app.py", "child"], check=True)
        work = lambda value: model.create_infer_request().infer([np.full((1, 512), value, np.float32)])
        threads = [threading.Thread(target=work, args=[value]) for value in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        queue = ov.AsyncInferQueue(model, 2)
        for value in range(3, 7):
            queue.start_async([np.full((1, 512), value, np.float32)])
        queue.wait_all()
        """,
        recorder,
    )
    calls = [call for model in capture.models.values() for call in model.calls]
    by_value = {int(capture.tensor(call.event.inputs[0]).load()[0, 0]): call for call in calls}
    assert {value: call.event.is_async for value, call in by_value.items()} == {
        value: 3 <= value < 7 for value in (*range(7), 9)
    }
    unit = capture.tensor(by_value[1].result.outputs[0]).load()
    for value, call in by_value.items():
        np.testing.assert_allclose(capture.tensor(call.result.outputs[0]).load(), value * unit, atol=1e-3)
    assert sum(path.stat().st_size for path in Path("capture").rglob("*") if path.is_file()) < 1.2 * 512 * 512 * 4


@RECORDERS
def test_the_program_keeps_its_bits_its_streams_its_exceptions_and_its_status(recorder):
    app = program(
        """
        model = compiled("cnn.xml")
        print(model(normal(1, 3, 32, 32))[0].tobytes().hex(), sys.stdin.read())
        try:
            core.compile_model("cnn.xml", "NO_SUCH_DEVICE")
        except RuntimeError as error:
            print(error, file=sys.stderr)
        sys.exit(7)
        """
    )
    plain = subprocess.run(app, input="typed", capture_output=True, text=True)
    options = "--save", "capture", "--record-only", "--json", "report.json"
    run = command("run", *options, "--", *app, input="typed", env=with_recorder(recorder))
    assert (run.out.startswith(plain.stdout), run.err, run.status) == (True, plain.stderr, 0)
    assert "exited with 7" in run.out
    assert '"exit_status": 7' in Path("report.json").read_text()


@RECORDERS
def test_a_capture_that_vanishes_does_not_end_the_program(recorder):
    app = program(
        """
        import shutil
        model = compiled("cnn.xml")
        shutil.rmtree("capture")
        model(normal(1, 3, 32, 32)), compiled("dense.xml")(normal(1, 16))
        open("ended", "w").close()
        """
    )
    report = ovbisect.run(app, save="capture", env=with_recorder(recorder))
    assert (report.verdict, report.program.exit_status, Path("ended").exists()) == ("inconclusive", 0, True)


@RECORDERS
def test_the_capture_stays_within_its_limit(recorder):
    capture = recorded(
        """
        model = compiled("dense.xml")
        for rows in range(1, 30):
            model(normal(100 * rows, 16))
        """,
        recorder,
        capture_limit="256K",
    )
    (model,) = capture.models.values()
    assert sum(path.stat().st_size for path in Path("capture").rglob("*") if path.is_file()) <= 2**18
    assert (model.calls_made, capture.damaged, kept(model)[0]) == (29, 0, (0, "first"))
    assert sum(each.without_room for each in model.counts.values()) > 10


@pytest.mark.parametrize("options", only_some([(), ("--save", "kept")], [()], pytest.mark.slow))
def test_when_ovbisect_is_killed_the_program_ends_and_no_capture_stays(options):
    app = program(
        """
        import subprocess, time
        compiled("dense.xml")(normal(1, 16))
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60); print('on')"], start_new_session=True)
        print(os.getpid(), os.environ["OVBISECT_CAPTURE"], sep="\\n", flush=True)
        time.sleep(60)
        print('on')
        """
    )
    with subprocess.Popen([*COMMAND, "run", *options, "--", *app], stdout=subprocess.PIPE, text=True) as run:
        own, folder = psutil.Process(int(run.stdout.readline())), Path(run.stdout.readline().strip())
        assert (folder / "events.jsonl").exists()
        next(each for each in own.parents() if "run" in each.cmdline()).kill()
        assert run.stdout.read() == ""  # it ends when the program and its child have
    for _ in range(600):
        if folder.exists():
            time.sleep(0.1)
    assert not folder.exists()


@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_reaches_the_program_and_its_calls_are_still_judged(number):
    app = program(
        """
        compiled("dense.xml")(normal(1, 16))
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        print("ready", flush=True)
        signal.pause()
        """
    )
    with subprocess.Popen(
        [*COMMAND, "run", "--", *app], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        assert run.stdout.readline() == "ready\n"
        run.send_signal(number)
        out = run.stdout.read()
    assert (run.returncode, out.startswith("PASS"), number.name in out) == (0, True, True)


def test_bad_commands_and_folders_are_refused_before_anything_runs():
    touch = [sys.executable, "-c", "open('ran', 'w')"]
    Path("mine").mkdir()
    Path("mine/notes").write_text("mine")
    for options, words in (
        ({"save": "mine"}, "not an empty folder"),
        ({"record_only": True}, "--save"),
        ({"capture_limit": "1K"}, "at least 128K"),
        ({"calls": 1}, "--calls is 1"),
        ({"prompt": "hello"}, "Leave out --prompt"),
    ):
        with pytest.raises(InputError, match=words):
            ovbisect.run(touch, **options)
    with pytest.raises(InputError, match="can't be started"):
        ovbisect.run(["./no-such-program"], save="new")
    with pytest.raises(InputError, match="as a list"):
        ovbisect.run("python app.py")
    assert (os.listdir(), os.listdir("mine")) == (["mine"], ["notes"])


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_read_a_capture(exists):
    if exists:
        Path("kept").mkdir(mode=0o755)
    command("run", "--save", "kept", "--", sys.executable, "-c", "pass")
    assert Path("kept").stat().st_mode & 0o777 == 0o700
