"""The texts in a paged model's calls, and the calls that give the same texts to its stateful form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ovbisect.errors import InputError
from ovbisect.model import paging
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Graph
from ovbisect.model.inputs import decoder
from ovbisect.model.inputs.generate import SIZE_CHOICES
from ovbisect.model.inputs.given import Provenance, Sample
from ovbisect.numerics.rounding import Array
from ovbisect.runtimes.pool import Pool


class Piece(NamedTuple):
    """The tokens that one call adds to a text."""

    call: int
    rows: slice
    """Which of the call's tokens they are."""


@dataclass
class PagedText:
    pieces: list[Piece] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)
    """The block and the offset of each token in the cache."""


def texts_in(graph: Graph, calls: Calls) -> list[PagedText]:
    """Raises InputError if a call goes on from tokens that are no earlier text as a whole."""
    texts: list[PagedText] = []
    for number, call in enumerate(calls):
        for sequence in paging.sequences_in(graph, call):
            places = list(zip(sequence.blocks.tolist(), sequence.offsets.tolist(), strict=True))
            if not sequence.past:
                texts.append(text := PagedText())
            elif earlier := [each for each in texts if each.places == places[: sequence.past]]:
                text = earlier[-1]
            else:
                raise InputError(f"Call {number + 1} reads tokens from the cache that no earlier call gave as a text.")
            text.pieces.append(Piece(number, sequence.new))
            text.places = places
    return texts


def stateful_calls(pool: Pool, stateful: Graph, paged: Graph, calls: Calls, pieces: Sequence[Piece]) -> Calls:
    """Returns one call for each piece of a text, with the tokens and the positions that the paged model got."""
    conversation, feeds = decoder.Conversation(stateful, {}, SIZE_CHOICES[0], seed=0), []
    for number, rows in pieces:
        given: dict[str, Array] = {}
        for name in (decoder.IDS, decoder.POSITIONS):
            if name in stateful.inputs and len(stateful.tensor(stateful.inputs[name]).shape or ()) == 2:
                given[name] = np.asarray(calls[number][paged.inputs[name]].load()).reshape(-1)[rows][None]
        sample = conversation.next(Sample(given, dict.fromkeys(given, Provenance("from the paged call"))), number)
        feeds.append({port: pool.store(sample.arrays[name]) for name, port in stateful.inputs.items()})
    return Calls(tuple(feeds))
