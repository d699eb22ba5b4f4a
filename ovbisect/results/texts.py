"""What a pipeline wrote. These hold the user's prompts, so no bug report may quote them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenDifference:
    """The first token at which two answers part. Both sides had read the same tokens until then."""

    place: int
    """Counting from 1, among the tokens of the answer."""
    token: str
    reference_token: str
    margin: float
    """By how much the reference's logit of its own token lies above that of the device's."""
    is_near_tie: bool
    """Whether the reference finds the two so nearly equal that a healthy device may choose either."""


@dataclass(frozen=True)
class Answer:
    """The likeliest continuation of one request, on a device and on the reference. It bears on no verdict."""

    model: str
    """The stage that chose the tokens."""
    device: str
    reference: str
    prompt: str | None
    files: tuple[str, ...]
    """The request's picture and sound."""
    is_built_in: bool
    text: str
    reference_text: str
    tokens: int
    """How many both sides chose before they parted, or in all."""
    difference: TokenDifference | None = None
    error: float | None = None
    """With several stages: the logits' worst relative L2 error, where each side's stages fed each other."""
    wrong_stage: str = ""
    """The first stage of the pipeline that has a finding on this device."""
