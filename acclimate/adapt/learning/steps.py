"""Step rules: from gradients at chosen points to the direction that the optimizer descends."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from acclimate.adapt.methods import Recipe


class Evaluation(NamedTuple):
    gradient: Tensor
    selected: Tensor  # the frames that the loss was averaged over
    entropy: Tensor  # their mean entropy
    prediction: Tensor  # their mean class probabilities


class Evaluate(Protocol):
    def __call__(
        self, theta: Tensor, among: Tensor | None = None, *, exact: bool = False
    ) -> Evaluation:
        """`exact` rules out mixed precision."""


def unit(vector: Tensor) -> Tensor:
    normalized: Tensor = vector / (vector.norm() + 1e-12)
    return normalized


def plain(evaluate: Evaluate, theta: Tensor, *_: object) -> Evaluation:
    return evaluate(theta)


def sharpness_aware(evaluate: Evaluate, theta: Tensor, _: Tensor, recipe: Recipe) -> Evaluation:
    """The gradient at the worst point nearby, from the frames that are reliable at both."""
    here = evaluate(theta)
    return evaluate(theta + recipe.radius * unit(here.gradient), among=here.selected)


def flatem(evaluate: Evaluate, theta: Tensor, source: Tensor, recipe: Recipe) -> Evaluation:
    """MoTTA's flatness-aware step. The names are those of docs/methods.md."""
    share = recipe.zeroth_order_share
    # g1 − g0 is small beside either, and 16-bit rounding would decide where it points.
    here = evaluate(theta, exact=share < 1)
    g0 = here.gradient
    probe = theta + recipe.radius * unit(g0)
    g1 = evaluate(probe, exact=share < 1).gradient
    a, b = g1, g0
    if share < 1:
        theta2 = theta + recipe.first_order_radius * unit(g1 - g0)
        g2 = evaluate(theta2).gradient
        probe = theta2 + recipe.radius * unit(g2)
        g3 = evaluate(probe).gradient
        a, b = share * g1 + (1 - share) * g3, g0 + (1 - share) * g2
    across = b - b.dot(unit(a)) * unit(a)
    direction = a - recipe.projection_weight * across + 2 * recipe.source_pull * (probe - source)
    return here._replace(gradient=direction)


STEP_RULES: dict[str, Callable[[Evaluate, Tensor, Tensor, Recipe], Evaluation]] = {
    "statistics-only": plain,  # the objective then skips the backward pass
    "plain": plain,
    "sharpness-aware": sharpness_aware,
    "flatem": flatem,
}
