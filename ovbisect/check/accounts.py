"""What a check says of the model's outputs against one reference, when no segment is faulty."""

from dataclasses import dataclass
from typing import NamedTuple

from ovbisect.model.graph import Layer
from ovbisect.model.outputs import Errors
from ovbisect.numerics.metrics import Error
from ovbisect.numerics.tolerances import MAX_ERROR_WHEN_GENERATED
from ovbisect.results import Cause
from ovbisect.subject.options import Options
from ovbisect.words import percent


@dataclass(frozen=True)
class OutputLoss:
    """Every layer is right to its precision, and the outputs still move."""

    reference: str
    cause: Cause
    source: str
    """What makes it, as the subject of a sentence."""
    errors: Errors
    """Of each output, or of its part that is furthest off."""
    layers: tuple[Layer, ...] = ()
    more_layers: int = 0
    """How many others lose less than those named."""
    is_of_quantisers: bool = False
    """Whether it is the model's own quantisation, whose layers can be ranked."""
    is_of_weights: bool = False
    """Whether it is that of saving the weights in f16."""
    removed_by: str = ""
    """What was seen to remove it, as a sentence."""
    remark: str = ""
    advice: str = ""
    """A remedy that was not tried."""

    @property
    def kind(self) -> str:
        """Equal for two accounts of one loss, whatever their figures."""
        return self.source.partition(",")[0]


@dataclass(frozen=True)
class Amplification:
    """The outputs differ by more than rounding, for a reason that was shown and is no fault."""

    reference: str
    text: str
    layers: tuple[Layer, ...] = ()


@dataclass(frozen=True)
class Unexplained:
    reference: str
    size: float


Account = OutputLoss | Amplification | Unexplained


class Overrun(NamedTuple):
    """An output that loses more than it may."""

    error: Error
    output: str
    limit: str
    """The limit in words."""
    by_metric: str = ""
    """The cost in words, if the limit is on a metric."""

    @property
    def cost(self) -> str:
        return self.by_metric or cost_words(self.output, self.error)


def cost_words(output: str, error: Error) -> str:
    """Completes "... costs"."""
    return f"{output + error.part if error.part else 'the outputs'} an error of {percent(error.size)}"


def over_the_limit(errors: Errors, options: Options, is_generated: bool = False) -> Overrun | None:
    """The worst such output. Where the user set no limit, it is wider on generated inputs."""
    over = []
    for (_, name), error in errors.items():
        limits = options.limits(name)
        if is_generated and limits.max_error is None:
            if error.size >= MAX_ERROR_WHEN_GENERATED:
                over.append(
                    Overrun(error, name, f"the limit of {percent(MAX_ERROR_WHEN_GENERATED)} for generated inputs")
                )
        elif error.size > limits.most_loss:
            over.append(Overrun(error, name, options.words_for_limit(name)))
    return max(over, key=lambda each: each.error.size, default=None)
