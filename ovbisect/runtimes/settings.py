"""Whether OpenVINO has a device, and takes the properties that were given for it."""

from collections.abc import Mapping

from ovbisect.errors import InputError
from ovbisect.model.probe import Unrunnable
from ovbisect.runtimes.pool import Pool
from ovbisect.runtimes.runtime import SIMULATED
from ovbisect.words import choices

_FOR_A_GPU = (
    "Install Intel's graphics driver. On Linux that is the packages intel-opencl-icd and ocl-icd-libopencl1, and you "
    "must be in the group render; a container also needs /dev/dri. With no GPU, -d simulated:f16 predicts overflows."
)


def check_settings(pool: Pool, device: str, properties: Mapping[str, str]) -> None:
    """Refuse an unknown device or property now: later it would look like a crash."""
    if device not in pool.devices and (failure := _refusal(pool, device, {})):
        missing = f"OpenVINO has no device {device} here."
        if device.startswith("GPU") and not any(name.startswith("GPU") for name in pool.devices):
            raise InputError(f"{missing} {_FOR_A_GPU}")
        if device.partition(":")[0] in ("AUTO", "HETERO", "MULTI", "BATCH"):
            missing += f" {failure.reason}"
        raise InputError(f"{missing} {choices(device, [*pool.devices, *SIMULATED])}")
    known = pool.devices.get(device, {}).get("properties", [])
    for key, value in properties.items():
        if failure := _refusal(pool, device, {key: value}):
            if key in known or "nsupported property" not in failure.reason:
                raise InputError(f"{device} refuses {key}={value}: {failure.reason} Give another value.")
            raise InputError(f"{device} has no property {key}. {choices(key, known, most=40)}")


def _refusal(pool: Pool, device: str, properties: Mapping[str, str]) -> Unrunnable | None:
    answer = pool.worker("openvino").send("try_settings", device=device, properties=properties).get()
    return answer if isinstance(answer, Unrunnable) else None
