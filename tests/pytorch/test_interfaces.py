"""The ways to give a module: a file, an object, Hugging Face and the gate."""

import json
import shutil

import numpy as np
import openvino as ov
import pytest
import torch

import ovbisect
from scripts.scoring.pytorch_ops import pytorch_ops
from scripts.scoring.score import Setting
from tests.helpers import accuracy_command, command, hunt
from tests.pytorch import modules
from tests.pytorch.helpers import FILE, convert, example, line_of, named, needs_a_difference

pytestmark = pytest.mark.pytorch


def test_the_command_converts_a_file_and_shows_the_line(tmp_path):
    needs_a_difference(convert(modules.rounds(), tmp_path), modules.rounds(), example())
    run = accuracy_command(named("rounds"), "--json", tmp_path / "report.json", "--html", tmp_path / "report.html")
    assert run.status == 1
    for shown in ("blocks.0.1 (Rounds)", "aten::round", f"modules.py:{line_of('rounds')}", "decimals=2"):
        assert shown in run.out
    assert "blocks.0.1 (Rounds)" in (tmp_path / "report.html").read_text("utf-8")
    report = ovbisect.Report.from_dict(json.loads((tmp_path / "report.json").read_text()))
    assert (report.findings[0].source.line, report.environment["torch"]) == (line_of("rounds"), torch.__version__)


def test_a_module_in_memory_is_left_as_it_is(tmp_path):
    class Local(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = torch.nn.BatchNorm1d(6), 0

        def forward(self, x, shift):
            self.calls += 1
            return self.norm(x) + shift

    module, given = Local(), {"shift": torch.ones(8, requires_grad=True), "x": example()}
    report = hunt(module, inputs=given)
    assert (report.verdict, report.model) == ("pass", "<Local>")
    assert (module.training, module.calls, float(module.norm.running_mean.abs().sum())) == (True, 0, 0)
    with pytest.raises(ovbisect.InputError, match="needs an example"):
        hunt(module)


def test_a_module_in_memory_is_the_reference_of_a_model_in_memory():
    module = modules.normalises()
    model = ov.convert_model(modules.normalises(), example_input=example())
    module.first.weight.data *= 1.001
    (finding,) = hunt(model, reference_model=module, inputs=[example()]).findings
    assert finding.source.module == "first"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", r"net.py has no function model\(\)"),
        ("def model(): return 3", "returns a int. Return a torch.nn.Module"),
        ("def model():\n    return 1 / 0", r"ZeroDivisionError: division by zero \(net.py, line 2\)"),
        ("import sys; sys.exit(2)", "Running net.py raised SystemExit"),
        ("def model(:", "SyntaxError"),
        ("import torch\ndef model(): return torch.nn.Linear(5, 2)", "can't run the inputs"),
    ],
)
def test_a_bad_file_gets_its_cause(judge, tmp_path, text, message):
    (tmp_path / "net.py").write_text(text)
    with pytest.raises(ovbisect.InputError, match=message):
        judge(convert(modules.normalises(), tmp_path), reference_model=tmp_path / "net.py", inputs=[example()])


def test_a_file_imports_from_beside_itself_and_leaves_nothing_there(judge, tmp_path):
    for name, layer in (("first", "Tanh"), ("second", "Sigmoid")):
        (folder := tmp_path / name).mkdir()
        (folder / "layers.py").write_text(f"from torch.nn import {layer} as Layer")
        (folder / "net.py").write_text(
            "import torch, layers\nif __name__ == '__main__': raise SystemExit\n"
            "def model(): return layers.Layer()\ndef inputs(): return (torch.arange(6.0).reshape(2, 3),)"
        )
        report = judge(folder / "net.py")
        assert (report.verdict, report.layers[0].op) == ("pass", layer)
        assert sorted(each.name for each in folder.iterdir()) == ["layers.py", "net.py"]


def test_the_gate_takes_a_module_as_the_reference(tmp_path):
    shutil.copy(FILE, tmp_path / "net.py")
    convert(modules.normalises(), tmp_path)
    (tmp_path / "ovbisect.toml").write_text('[[model]]\npath = "model.xml"\nreference_model = "net.py:normalises"\n')
    assert command("gate", tmp_path, "--update").status == 0
    source = (tmp_path / "net.py").read_text()
    (tmp_path / "net.py").write_text(source.replace("nn.GELU()", "nn.GELU('tanh')"))
    run = command("gate", tmp_path)
    assert run.status == 1
    assert "last.1 (GELU)" in run.out


class _Decoder(torch.nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.whole = whole

    def forward(self, input_ids, encoder_hidden_states):
        return {
            "logits": self.whole(
                encoder_outputs=(encoder_hidden_states,), decoder_input_ids=input_ids, use_cache=False
            ).logits
        }


@pytest.fixture
def tiny_t5(tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "t5")
    return model


def test_hf_works_out_the_part_from_the_irs_inputs(judge, tiny_t5, tmp_path):
    ids = torch.arange(10).reshape(2, 5)
    parts = {
        "encoder.block.0.layer.1": (tiny_t5.encoder, {"input_ids": ids}),
        "decoder.block.0.layer.2": (
            _Decoder(tiny_t5),
            {"input_ids": ids, "encoder_hidden_states": torch.randn(2, 7, 16)},
        ),
    }
    for layer, (module, given) in parts.items():
        tiny_t5.get_parameter(f"{layer}.DenseReluDense.wo.weight").data *= 1.001
        ov.save_model(ov.convert_model(module, example_input=given), tmp_path / "part.xml", compress_to_fp16=False)
        (finding,) = judge(tmp_path / "part.xml", reference_model=f"hf:{tmp_path / 't5'}", inputs=given).findings
        assert finding.source.module == f"{layer}.DenseReluDense.wo"


def test_hf_runs_no_pickle_and_no_code_of_the_repository(judge, tiny_t5, tmp_path):
    path, folder = convert(modules.normalises(), tmp_path), tmp_path / "t5"
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(own))
    with pytest.raises(ovbisect.InputError, match="code of its own, which ovbisect never runs"):
        judge(path, reference_model=f"hf:{folder}", inputs=[example()])
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ovbisect.InputError, match="a pickle is never opened"):
        judge(path, reference_model=f"hf:{folder}", inputs=[example()])


def test_an_output_that_the_module_lacks_is_not_passed(judge, tmp_path):
    model = ov.Core().read_model(convert(modules.normalises(), tmp_path))
    model.add_outputs(next(op for op in model.get_ops() if op.get_type_name() == "Tanh").output(0))
    ov.save_model(model, tmp_path / "more.xml", compress_to_fp16=False)
    assert judge(tmp_path / "more.xml", reference_model=named("normalises")).verdict == "inconclusive"
    assert judge(tmp_path / "more.xml", reference_model=named("normalises"), allow_unchecked=True).verdict == "pass"


def test_the_worst_of_several_samples_is_followed(judge, tmp_path):
    samples = [{"x": (example() * sign).numpy()} for sign in (1, 2, -1, 3)]
    (finding,) = judge(
        convert(modules.branches(), tmp_path), reference_model=named("branches"), inputs=samples
    ).findings
    assert finding.when == "sample 3"


def test_a_small_memory_limit_pairs_fewer_tensors_and_still_finds_the_fault(judge, tmp_path):
    path = convert(modules.rounds(), tmp_path)
    needs_a_difference(path, modules.rounds(), example())
    given = {"x": np.tile(example(), (20, 1, 1))}
    report = judge(path, reference_model=named("rounds"), inputs=given, memory_limit="60K")
    assert [each.source.op for each in report.findings] == ["aten::round"]
    assert report.coverage[-1].segments < 5


def test_a_sample_of_pytorchs_own_operators(tmp_path):
    scores = list(pytorch_ops(Setting(tmp_path, ops=("round.decimals_3", "cumsum", "mul", "softmax"))))
    assert scores[0].of >= 10
    assert not [score for score in scores if score.of and not score.is_met]
