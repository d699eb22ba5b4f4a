"""What a campaign runs its models on, as plain data that can be sent to another process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ovbisect.fuzzing.screen import Screen
from ovbisect.runtimes import engines
from ovbisect.runtimes.engines.openvino import settings
from ovbisect.runtimes.engines.openvino.screening import Screener
from ovbisect.runtimes.pool import Pool
from ovbisect.subject.options import Options

# No generated model comes near it.
_MEMORY_LIMIT = 2**30


@dataclass(frozen=True)
class Target:
    device: str
    precision: str | None = None
    config: dict[str, str] = field(default_factory=dict)
    reference: str | None = None
    """A device. Only what it gets right is a finding."""
    timeout: float = 10.0
    varies_a_model: bool = False
    """Whether the models hold pieces of the user's own, with its weights and activations."""

    def options(self, out: Path | None = None, is_sequence: bool = False) -> Options:
        return Options(
            _MEMORY_LIMIT,
            devices=[self.device],
            precision=self.precision,
            config=self.config,
            timeout=self.timeout,
            out=out,
            sequence=is_sequence,
            is_public=not self.varies_a_model,
        )

    def screen(self, pool: Pool, device: str = "", announce: Callable[[str], None] = lambda doing: None) -> Screen:
        """The target's; or that of another device, which is run alike if only its release differs."""
        engine, _ = engines.split_device(device or self.device)
        is_alike = engine == engines.split_device(self.device)[0]
        frontend = engines.open_frontend(pool, device or self.device, announce)
        return Screen(Screener(frontend, engine, self.options().properties if is_alike else settings.MOST_EXACT))
