"""What each side answers to the requests of a script, as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbisect.judge.tokens import is_near_tie
from ovbisect.pipeline.choices import Choices
from ovbisect.pipeline.preparing import Preparer
from ovbisect.pipeline.script import Script
from ovbisect.results import Answer, TokenDifference


@dataclass(frozen=True)
class Answerer:
    """Makes the Answers of one device."""

    preparer: Preparer
    model: str
    device: str
    reference: str

    def answers(self, script: Script, ours: Choices, theirs: Choices) -> Iterator[Answer]:
        """Yields one for each request."""
        for row, request in enumerate(script.requests):
            own, expected = (self._until_its_end(choices.tokens(row)) for choices in (ours, theirs))
            shared = min(len(own), len(expected))
            place = next((at for at in range(shared) if own[at] != expected[at]), None)
            difference = None
            if place is None:
                own, expected = own[:shared], expected[:shared]
            else:
                scores = theirs.scores[place][row]
                margin = float(scores[expected[place]] - scores[own[place]])
                names = (self.preparer.decode([each[place]], with_special_tokens=True) for each in (own, expected))
                difference = TokenDifference(place + 1, next(names), next(names), margin, is_near_tie(margin))
            yield Answer(
                self.model,
                self.device,
                self.reference,
                request.prompt,
                tuple(path.name if self._is_ours(path) else str(path) for path in request.files),
                request.origin.is_generated,
                self._text(own),
                self._text(expected),
                shared if place is None else place,
                difference,
            )

    def _is_ours(self, path: Path) -> bool:
        return path.is_relative_to(self.preparer.pool.folder)

    def _until_its_end(self, tokens: Sequence[int]) -> Sequence[int]:
        ends = self.preparer.export.tokens("eos_token_id")
        return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in ends), len(tokens))]

    def _text(self, tokens: Sequence[int]) -> str:
        """Special tokens are shown only if there is nothing else."""
        return self.preparer.decode(tokens, with_special_tokens=False) or self.preparer.decode(tokens, True)
