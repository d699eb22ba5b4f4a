"""A stand-in for an NPU: another device's numbers behind the NPU plugin's interface.

It shows how ovbisect meets that interface, and nothing about a real NPU's numbers. Every Python that starts with this
folder on its PYTHONPATH gets it, workers and reproducers included. `scripts/stand_in_npu.py` sets the variables:

- STAND_IN_NPU is the generation. The "old" one always lists its precision, and the "new" one only if that was set.
- STAND_IN_NPU_ON is the device that really computes.
- STAND_IN_NPU_SPOILS may name a layer that the compiler's optimisations scale by 1.05.
"""

import importlib.machinery
import os
import sys
import tempfile

PRECISION, OPTIONS = "INFERENCE_PRECISION_HINT", "NPU_COMPILATION_MODE_PARAMS"
WRITABLE = (
    PRECISION,
    OPTIONS,
    "EXECUTION_MODE_HINT",
    "PERFORMANCE_HINT",
    "PERF_COUNT",
    "NPU_TILES",
    "NPU_TURBO",
    "NPU_BYPASS_UMD_CACHING",
)


def ops_of(ov):
    return ov.opset13 if hasattr(ov, "opset13") else ov.runtime.opset13


class CompiledModel:
    def __init__(self, ov, real, properties):
        self._ov, self._real = ov, real
        self._listed = {"PERFORMANCE_HINT": "LATENCY", "EXECUTION_DEVICES": "NPU", **properties}
        if os.environ["STAND_IN_NPU"] == "old":
            self._listed[PRECISION] = "f16"

    def __getattr__(self, name):
        return getattr(self._real, name)

    def __call__(self, *arguments, **options):
        return self._real(*arguments, **options)

    def get_runtime_model(self):
        ops = ops_of(self._ov)
        return self._ov.Model([ops.result(ops.constant(0.0))], [])

    def get_property(self, key):
        if key == "SUPPORTED_PROPERTIES":
            return dict.fromkeys(self._listed, "RO")
        if key == PRECISION:
            return self._ov.Type.f16
        if key not in self._listed:
            raise RuntimeError(f"Unsupported configuration key: {key}")
        return self._listed[key]


def refuse_as_the_plugin_does(model, properties):
    for key in properties:
        if key not in WRITABLE:
            raise RuntimeError(f"[ NOT_FOUND ] Option '{key}' is not supported for current configuration")
    if (precision := properties.get(PRECISION, "f16")) not in ("f16", "i8"):
        raise RuntimeError(f"Wrong value {precision} for property key {PRECISION}. Supported values: f16, i8")
    if model.is_dynamic():
        raise RuntimeError("Upper bounds were not specified, got the default value - '9223372036854775807'")


def as_the_compiler_leaves_it(ov, model, properties):
    options = dict(word.split("=", 1) for word in properties.get(OPTIONS, "").split())
    widened = options.get("compute-layers-with-higher-precision", "").split(",")
    model = model.clone()
    for node in model.get_ops():
        is_spoilt = node.get_friendly_name() == os.environ.get("STAND_IN_NPU_SPOILS")
        if is_spoilt and options.get("optimization-level") != "0":
            readers = node.output(0).get_target_inputs()
            scaled = ops_of(ov).multiply(node, ops_of(ov).constant(1.05, ov.Type.f32))
            for reader in readers:
                reader.replace_source_output(scaled.output(0))
        if node.get_type_name() in widened:
            node.get_rt_info()["precise_0"] = ""
    if widened == [""]:
        return model
    with tempfile.TemporaryDirectory() as folder:  # the GPU plugin obeys the marks only in a model that it has read
        ov.save_model(model, path := os.path.join(folder, "model.xml"), compress_to_fp16=False)
        core = ov.Core()
        core.set_property({"ENABLE_MMAP": False})
        return core.read_model(path)


def add_the_npu(ov):
    compile_model, get_property, devices = ov.Core.compile_model, ov.Core.get_property, ov.Core.available_devices
    facts = {
        "FULL_DEVICE_NAME": "Stand-in NPU",
        "DEVICE_ARCHITECTURE": "4000",
        "SUPPORTED_PROPERTIES": dict.fromkeys(WRITABLE, "RW"),
        PRECISION: ov.Type.f16,
    }

    def compile_for_it(core, model, device_name=None, config=None, **more):
        if device_name != "NPU":
            return compile_model(core, model, device_name, config, **more)
        if not isinstance(model, ov.Model):
            model = core.read_model(model)
        properties = dict(config or {})
        refuse_as_the_plugin_does(model, properties)
        model = as_the_compiler_leaves_it(ov, model, properties)
        engine = os.environ["STAND_IN_NPU_ON"]
        real = compile_model(core, model, engine, {PRECISION: "f32" if engine == "CPU" else "f16"})
        return CompiledModel(ov, real, properties)

    def get_its_property(core, *arguments):
        if arguments[0] != "NPU":
            return get_property(core, *arguments)
        if arguments[1] not in facts:
            raise RuntimeError(f"Unsupported configuration key: {arguments[1]}")
        return facts[arguments[1]]

    ov.Core.compile_model, ov.Core.get_property = compile_for_it, get_its_property
    ov.Core.available_devices = property(lambda core: [*devices.__get__(core), "NPU"])


class AfterImport:
    """Workers must load the pass filter before OpenVINO, so the stand-in waits until they import it."""

    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "openvino" else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_add(module):
                load(module)
                add_the_npu(module)

            spec.loader.exec_module = load_and_add
        return spec


if os.environ.get("STAND_IN_NPU"):
    sys.meta_path.insert(0, AfterImport())
