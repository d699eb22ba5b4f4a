"""OpenVINO's properties and variables that can heal a fault or a loss, and when each is worth a compile."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ovbisect.model import elements
from ovbisect.model.graph import Graph
from ovbisect.model.probe import Record
from ovbisect.model.quantisation import SIGNIFICANT_BITS, is_quantised
from ovbisect.results import Cause, Excuse
from ovbisect.runtimes.runtime import Runtime
from ovbisect.runtimes.variation import IN_F32, PRECISION_HINT, LossyFeature, Setting, Variation

MOST_EXACT = {"EXECUTION_MODE_HINT": "ACCURACY", PRECISION_HINT: "f32"}
_GROUP_SIZE = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_CACHE = "KV_CACHE_PRECISION"
# The GPU plugin leaves these two on in the ACCURACY mode.
AS_A_REFERENCE = {**MOST_EXACT, _GROUP_SIZE: "0", _CACHE: "f32"}
_HALVES_OF_THE_CACHE = ("KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION")
# The first three say where a model cache is, and the others how its blobs are made and found.
_CACHE_PLACES = ("CACHE_DIR", "CACHE_PATH", "NPUW_CACHE_DIR")
_OF_THE_MODEL_CACHE = (*_CACHE_PLACES, "CACHE_MODE", "CACHE_BLOB_ID", "CACHE_MODEL_PATH")
# As in DEVICE_PROPERTIES={CPU:{CACHE_DIR:cache}}.
_NESTED_PLACE = re.compile(rf"\b(?:{'|'.join(_CACHE_PLACES)}):([^,}}]*)")
_USUAL_SCALE, _SMALL_GROUP = 64, 32
# The NPU's compiler takes its options in one property, as words of the form name=value.
_COMPILER_OPTIONS = "NPU_COMPILATION_MODE_PARAMS"
_NPU_QUANTISES = "NPU_COMPILER_DYNAMIC_QUANTIZATION"
# These are the ops that Intel's own pipelines name in that option, for their norms and gates.
_WIDENED_ON_THE_NPU = ("Sqrt", "Power", "ReduceMean", "ReduceSum", "Add", "Sigmoid")


class _Offer(NamedTuple):
    setting: Setting
    device: str = ""
    """The kind of device that has it; empty for all."""
    concerns: Callable[[Graph], bool] = lambda graph: True
    """A compile is too slow to spend on a feature that the model can't use."""
    improves_on: Callable[[Record], bool] = lambda record: True
    """Whether it is a step up from the run that showed the fault."""


def _has_attention(graph: Graph) -> bool:
    return any(node.op in ("ScaledDotProductAttention", "Softmax", "ReadValue") for node in graph.nodes)


def _has_state(graph: Graph) -> bool:
    return any(node.op == "ReadValue" for node in graph.nodes)


def _has_quantisation(graph: Graph) -> bool:
    if is_quantised(graph, range(len(graph.nodes))):
        return True
    return any(graph.tensor(port).element in ("i8", "u8") for port in graph.consumers)


def _finer_cache(name: str, element: str) -> Setting:
    # Skipping the fusion that holds a cache heals whatever a finer cache does.
    meaning = "the KV cache is stored too coarsely"
    return Setting({_CACHE: element}, name=name, meaning=meaning, cause="setting", outranks_passes=True)


def _is_on(key: str) -> Callable[[Record], bool]:
    """The NPU lists a property of a compiled model only if it was set, and these are off by default."""
    return lambda record: record.settings.get(key) == "YES"


def _off_on_the_npu(key: str, name: str, meaning: str, cause: Cause | None = "setting") -> _Offer:
    return _Offer(Setting({key: "NO"}, name=name, meaning=meaning, cause=cause), "NPU", improves_on=_is_on(key))


def _npu_compiler(kind: str) -> _Offer:
    key, name = "NPU_COMPILER_TYPE", f"the {kind.lower()}'s compiler"
    setting = Setting({key: kind}, name=name, meaning=f"it is right with {name}")
    return _Offer(setting, "NPU", improves_on=lambda record: record.settings.get(key) != kind)


def _instruction_set(name: str) -> Setting:
    variables = {"ONEDNN_MAX_CPU_ISA": name, "OV_CPU_MAX_ISA": name}
    return Setting(environment=variables, name=f"instruction set {name}", meaning=f"the kernel for {name} is right")


# Narrow ones come first, since a wide one such as the execution mode heals whatever they do.
_OFFERS = (
    _Offer(
        _finer_cache("KV cache in 16 bits", "f16"),
        concerns=_has_state,
        improves_on=lambda record: not elements.is_float(cache_precision(record)),
    ),
    _Offer(_finer_cache("KV cache", "f32"), concerns=_has_state),
    _Offer(
        Setting(
            {_GROUP_SIZE: "0"},
            name="dynamic quantisation",
            meaning="activations are quantised to 8 bits at run time",
            cause="setting",
            outranks_passes=True,
        ),
        concerns=_has_quantisation,
    ),
    _Offer(
        Setting(
            {"LP_TRANSFORMS_MODE": "NO"},
            name="low-precision transformations",
            meaning="it is right when its quantised layers are computed in floats",
            cause="setting",
        ),
        concerns=_has_quantisation,
    ),
    _Offer(
        Setting(
            {"EXECUTION_MODE_HINT": "ACCURACY"},
            name="execution mode",
            meaning="the PERFORMANCE mode gives up accuracy",
            cause="setting",
        )
    ),
    _Offer(
        Setting({"SNIPPETS_MODE": "DISABLE"}, name="Snippets", meaning="Snippets generates wrong code for it"),
        device="CPU",
    ),
    _Offer(
        Setting(
            {"GPU_ENABLE_SDPA_OPTIMIZATION": "NO"},
            name="fused attention",
            meaning="the fused attention kernel is at fault",
        ),
        device="GPU",
        concerns=_has_attention,
    ),
    _Offer(
        Setting(
            {"CPU_RUNTIME_CACHE_CAPACITY": "0"},
            name="kernel cache",
            meaning="a kernel that was made for other shapes or values is reused",
        ),
        device="CPU",
        improves_on=lambda record: len(record.calls) > 1,
    ),
    _Offer(Setting({"INFERENCE_NUM_THREADS": "1"}, name="threads", meaning="it is right on one thread"), device="CPU"),
    _Offer(_instruction_set("AVX2"), device="CPU"),
    _Offer(_instruction_set("AVX"), device="CPU"),
    _off_on_the_npu(_NPU_QUANTISES, "the NPU's dynamic quantisation", "activations are quantised at run time"),
    _off_on_the_npu("NPU_QDQ_OPTIMIZATION", "QDQ optimisation", "the compiler rewrites its quantisers"),
    _off_on_the_npu("NPU_QDQ_OPTIMIZATION_AGGRESSIVE", "aggressive QDQ optimisation", "the compiler drops quantisers"),
    _off_on_the_npu("NPU_TURBO", "turbo", "it is right without the NPU's turbo mode", cause=None),
    _Offer(Setting({"NPU_TILES": "1"}, name="tiles", meaning="it is right on one tile of the NPU"), device="NPU"),
    _Offer(
        Setting({"NPUW_ONLINE_PIPELINE": "NONE"}, name="partitioning", meaning="it is right if NPUW leaves it whole"),
        device="NPU",
        improves_on=lambda record: "NPUW_F16IC" in record.settings,
    ),
    _npu_compiler("DRIVER"),
    _npu_compiler("PLUGIN"),
)


def without_the_cache(properties: Mapping[str, str]) -> dict[str, str]:
    """Returns properties under which OpenVINO really compiles, and neither reads nor writes a model cache."""
    kept = {key: value for key, value in properties.items() if key not in _OF_THE_MODEL_CACHE}
    return {key: _NESTED_PLACE.sub("CACHE_DIR:", value) for key, value in kept.items()}


def of_the_cache(properties: Mapping[str, str]) -> dict[str, str]:
    """Returns those that find a blob in the model cache, with its place as CACHE_DIR. Empty if there is none."""
    places = [properties.get(key, "") for key in _CACHE_PLACES]
    places += [place for value in properties.values() for place in _NESTED_PLACE.findall(value)]
    if not any(places):
        return {}
    others = {key: properties[key] for key in _OF_THE_MODEL_CACHE if key in properties and key not in _CACHE_PLACES}
    return {**others, "CACHE_DIR": os.path.abspath(next(filter(None, places)))}


def in_f32(runtime: Runtime) -> Setting:
    """NPUW cuts a model into parts, and passes tensors between them in f16 whatever the hint is."""
    if _normal(runtime.properties.get("NPU_USE_NPUW", "NO")) != "YES":
        return IN_F32
    return replace(IN_F32, properties={**IN_F32.properties, "NPUW_F16IC": "NO"})


def worth_trying(runtime: Runtime, record: Record | None) -> list[Setting]:
    found = [in_f32(runtime)]
    for offer in _OFFERS:
        is_a_step_up = record is None or offer.improves_on(record)
        if offer.device in _real_devices(runtime, record) and offer.concerns(runtime.graph) and is_a_step_up:
            found.append(offer.setting)
    if "NPU" in _real_devices(runtime, record):
        meaning = "it is right with fewer of the NPU compiler's passes"
        unoptimised = _compiler_option(runtime, "optimization-level", "0")
        found += [*higher_precision(runtime, record), Setting(unoptimised, name="optimisation", meaning=meaning)]
    return found


def higher_precision(runtime: Runtime, record: Record | None) -> list[Setting]:
    """The NPU has no f32 for a whole model, but its compiler widens the kinds of layer that it is told."""
    ops = {node.op for node in runtime.graph.nodes}
    named = [op for op in _WIDENED_ON_THE_NPU if op in ops]
    if not named or "NPU" not in _real_devices(runtime, record):
        return []
    properties = _compiler_option(runtime, "compute-layers-with-higher-precision", ",".join(named))
    meaning = "it is right with some kinds of layer in a higher precision"
    return [Setting(properties, name="higher precision", meaning=meaning, cause="precision")]


def _compiler_option(runtime: Runtime, name: str, value: str) -> dict[str, str]:
    """Returns the property with the user's other options kept."""
    others = [each for each in runtime.properties.get(_COMPILER_OPTIONS, "").split() if not each.startswith(f"{name}=")]
    return {_COMPILER_OPTIONS: " ".join([*others, f"{name}={value}"])}


def execution_devices(record: Record) -> list[str]:
    return record.settings.get("EXECUTION_DEVICES", "").split()


def _real_devices(runtime: Runtime, record: Record | None) -> str:
    """Their names, as text. AUTO chooses among them only as it compiles."""
    return record.settings.get("EXECUTION_DEVICES", runtime.engine) if record else runtime.engine


def switch_off(feature: Excuse, runtime: Runtime, record: Record) -> Variation | None:
    if feature == "dynamic" and _is_on(_NPU_QUANTISES)(record):
        return Variation({_NPU_QUANTISES: "NO"})
    if feature == "dynamic" and record.settings.get(_GROUP_SIZE) != "0":
        return Variation({_GROUP_SIZE: "0"})
    if feature == "cache" and cache_precision(record) != record.precision:
        # What the user set for keys or values alone would override the common property.
        keys = [_CACHE, *(key for key in _HALVES_OF_THE_CACHE if key in runtime.properties)]
        return Variation(dict.fromkeys(keys, record.precision))
    return None


def lossy_features(runtime: Runtime, record: Record) -> list[LossyFeature]:
    found = []
    if _has_state(runtime.graph) and _has_attention(runtime.graph) and _CACHE in record.settings:
        keys = [_CACHE, *(key for key in _HALVES_OF_THE_CACHE if key in runtime.properties)]
        used = cache_precision(record)
        finer = [each for each in ("u8", "f16", "f32") if SIGNIFICANT_BITS[each] > SIGNIFICANT_BITS[used]]
        if finer and (used != record.precision or _CACHE in runtime.properties):
            as_it_is = Variation({key: runtime.properties.get(key, used) for key in keys})
            steps = tuple(Variation(dict.fromkeys(keys, each)) for each in finer)
            found.append(LossyFeature(f"the KV cache in {used}", as_it_is, steps))
    if _has_quantisation(runtime.graph) and (size := record.settings.get(_GROUP_SIZE, "0")) != "0":
        steps = tuple(Variation({_GROUP_SIZE: str(each)}) for each in (_SMALL_GROUP, 0) if each < int(size))
        found.append(LossyFeature("dynamic quantisation", Variation({_GROUP_SIZE: size}), steps))
    if _has_quantisation(runtime.graph) and _is_on(_NPU_QUANTISES)(record):
        on, off = (Variation({_NPU_QUANTISES: each}) for each in ("YES", "NO"))
        found.append(LossyFeature("dynamic quantisation", on, (off,)))
    return found


def cache_precision(record: Record) -> str:
    """The coarsest type that the compiled model keeps keys or values in; its own precision if it names none."""
    named = [record.settings.get(key, "") for key in (_CACHE, *_HALVES_OF_THE_CACHE)]
    used = [record.precision, *(element for element in named if element in SIGNIFICANT_BITS)]
    return min(used, key=lambda element: (SIGNIFICANT_BITS[element], elements.is_float(element)))


def activation_scales(runtime: Runtime, record: Record, excess: float) -> list[Variation]:
    if "GPU" not in _real_devices(runtime, record):
        return []
    factors = [_USUAL_SCALE]
    if excess > 1:
        factors.insert(0, 2 ** math.ceil(math.log2(excess)))
    return [Variation({"ACTIVATIONS_SCALE_FACTOR": str(factor)}) for factor in dict.fromkeys(factors)]


def concurrently(runtime: Runtime) -> Variation:
    # With one stream, requests only take turns.
    streams = runtime.properties.get("NUM_STREAMS", "2")
    return Variation({"NUM_STREAMS": streams}, execution_mode="concurrent")


def ignored(properties: Mapping[str, str], record: Record) -> dict[str, str]:
    """What the compiled model says that it uses, where that is not what was asked for."""
    used = {**record.settings, PRECISION_HINT: record.precision}
    asked = without_the_cache(properties)
    return {key: used[key] for key, value in asked.items() if _normal(used.get(key, value)) != _normal(value)}


def _normal(value: str) -> str | float:
    try:
        return float(value)
    except ValueError:
        return {"TRUE": "YES", "FALSE": "NO"}.get(value.upper(), value.upper())
