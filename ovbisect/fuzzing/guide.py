"""Which models to try next: those near what reached something rare in OpenVINO, and away from known faults."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ovbisect.fuzzing.coverage import MATCHER
from ovbisect.fuzzing.generator.maker import Step
from ovbisect.fuzzing.generator.pieces import PIECE
from ovbisect.fuzzing.generator.recipe import Ingredient, Recipe

_SEEDS = 10**5
_SHARE_OF_MUTANTS, _SHARE_OF_ONNX = 0.4, 0.35
_MOST_STEPS = 4
_PATTERN_WEIGHT = 3
# A step that leads to a known fault in one model of so many is tried half as often.
_TOLERATED = 40
# There are many more pairs and kernels than matchers, and a matcher is the likelier to be wrong.
_MATCHER_WEIGHT = 20


@dataclass
class Experience:
    """What a campaign has learnt. It is kept from run to run."""

    reached: dict[str, int] = field(default_factory=dict)
    """How many models reached each feature."""
    examples: dict[str, str] = field(default_factory=dict)
    """For each feature, the seed of the last short model that reached it."""
    tried: dict[str, int] = field(default_factory=dict)
    wasted: dict[str, int] = field(default_factory=dict)
    """For each step, the models that had it; and those of them that were suspects of a known kind."""

    def learn(self, seed: str, features: Sequence[str] = (), is_known: bool = False) -> None:
        self.count_as_reached(features)
        for feature in features:
            if seed.count("/") <= max(self.examples.get(feature, seed).count("/"), 2):
                self.examples[feature] = seed
        for step in _steps_in(seed):
            self.tried[step] = self.tried.get(step, 0) + 1
            self.wasted[step] = self.wasted.get(step, 0) + is_known

    def count_as_reached(self, features: Iterable[str]) -> None:
        for feature in features:
            self.reached[feature] = self.reached.get(feature, 0) + 1

    def count(self, kind: str) -> int:
        return sum(feature.startswith(kind) for feature in self.reached)

    def promise(self, step: str) -> float:
        return 1 / (1 + _TOLERATED * self.wasted.get(step, 0) / (self.tried.get(step, 0) + _TOLERATED))


def _steps_in(seed: str) -> list[str]:
    return [part.partition(".")[0] for part in seed.split("/")[1:]]


class Guide:
    def __init__(self, experience: Experience, steps: Mapping[str, Step], chooser: random.Random) -> None:
        self._experience, self._steps, self._random = experience, steps, chooser
        self._pieces = [name for name in steps if name.startswith(PIECE)]
        # Patterns beside the user's pieces would bring their own faults, which that model is far from.
        self._others = [name for name, step in steps.items() if not (self._pieces and step.is_pattern)]

    def unguided(self, count: int) -> list[str]:
        """Chains of single ops, all equally likely."""
        names = [name for name in self._others if not self._steps[name].is_pattern]
        chains = (self._random.choices(names, k=self._random.randint(4, 11)) for _ in range(count))
        return [str(self._recipe(chain)) for chain in chains]

    def guided(self, count: int) -> list[str]:
        promise = self._experience.promise
        weights = [promise(name) * (_PATTERN_WEIGHT if self._steps[name].is_pattern else 1) for name in self._others]
        found = [self._mutant(parent, weights) for parent in self._parents(round(count * _SHARE_OF_MUTANTS))]
        while len(found) < count:
            names = self._random.choices(self._others, weights, k=self._random.choice((1, 1, 2, 2, 3)))
            if self._pieces:
                del names[2:]
                names[0] = self._random.choices(self._pieces, [promise(name) for name in self._pieces])[0]
            found.append(self._recipe(names))
        return [str(recipe) for recipe in found]

    def _recipe(self, names: Sequence[str]) -> Recipe:
        ingredients = tuple(Ingredient(name, self._seed()) for name in names)
        return Recipe("onnx" if self._random.random() < _SHARE_OF_ONNX else "ir", self._seed(), ingredients)

    def _seed(self) -> int:
        return self._random.randrange(_SEEDS)

    def _parents(self, count: int) -> list[Recipe]:
        """The rarer a feature, the likelier its example."""
        experience, seeds, weights = self._experience, [], []
        for feature, seed in experience.examples.items():
            steps = _steps_in(seed)
            if all(step in self._steps for step in steps):  # an earlier release of ovbisect may have had others
                seeds.append(seed)
                weight = _MATCHER_WEIGHT if feature.startswith(MATCHER) else 1
                weights.append(weight * min(map(experience.promise, steps)) / experience.reached.get(feature, 1))
        chosen = self._random.choices(seeds, weights, k=count) if seeds else []
        return [Recipe.parse(seed, self._steps) for seed in chosen]

    def _mutant(self, parent: Recipe, weights: Sequence[float]) -> Recipe:
        """With one thing changed: the shapes, the details of one step, or a further step."""
        ingredients, change = list(parent.ingredients), self._random.random()
        if change < 0.35:
            return replace(parent, seed=self._seed())
        if change < 0.7 or len(ingredients) >= _MOST_STEPS:
            at = self._random.randrange(len(ingredients))
            ingredients[at] = ingredients[at]._replace(seed=self._seed())
        else:
            # A piece of the user's model has its own inputs, and so stays first.
            at = self._random.randint(bool(self._pieces), len(ingredients))
            ingredients.insert(at, Ingredient(self._random.choices(self._others, weights)[0], self._seed()))
        return replace(parent, ingredients=tuple(ingredients))
