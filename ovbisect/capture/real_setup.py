"""The device and the properties that a recorded model really had, which is more than its compile asked for."""

from collections.abc import Collection, Mapping

from ovbisect.capture.reading import Recorded
from ovbisect.runtimes.engines.openvino import devices
from ovbisect.runtimes.engines.openvino.settings import without_the_cache


def device_of(recorded: Recorded, present: Collection[str]) -> str:
    """Returns the device to replay it on. A context, a DEVICE_ID or AUTO may have chosen one of several GPUs."""
    asked = recorded.event.device.partition("@")[0]
    if len(recorded.ran_on) != 1 or (ran_on := devices.as_listed(recorded.ran_on[0], present)) not in present:
        return asked
    if not devices.is_virtual(asked):
        return ran_on
    is_one_of_several = ran_on != devices.kind_of(ran_on)
    return f"AUTO:{ran_on}" if devices.kind_of(asked) == "AUTO" and is_one_of_several else asked


def with_those_of_the_core(
    recorded: Recorded, engine: str, properties: Mapping[str, str], overridden: Collection[str]
) -> dict[str, str]:
    """Adds what the program set on its Core for the devices that really run the model.

    What a compile asks for wins over that, and so do the user's options, whose keys are `overridden`.
    """
    of_the_core = {}
    for device, own in recorded.event.core_properties.items():
        if kept := {key: value for key, value in without_the_cache(own).items() if value and key not in overridden}:
            of_the_core[device] = kept
    if not devices.is_virtual(engine):
        # NPUW passes a compile's properties on to the devices under it.
        underneath = [each for each in properties.get("NPUW_DEVICES", "").split(",") if each]
        found = {}
        for device in (*underneath, engine):
            found.update(devices.addressed_to(device, of_the_core))
        return found | dict(properties)

    common, by_device = devices.split_by_device(properties)
    for device, own in of_the_core.items():
        defaults = {key: value for key, value in own.items() if key not in common}
        if defaults and not devices.is_virtual(device):
            by_device[device] = defaults | by_device.get(device, {})
    if not by_device:
        return common
    return {devices.BY_DEVICE: devices.text_by_device(by_device), **common}
