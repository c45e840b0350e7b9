"""What adaptation tells the user's callbacks."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from acclimate.adapt.policy.guard import Verdict
from acclimate.errors import first_line
from acclimate.graph.structure import Array

_Event = TypeVar("_Event")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str
    version: int
    """The one that serves from now on."""
    frame: int
    """The last that the guard saw, counted among those that the camera has served."""
    camera: str = ""
    shift: float | None = None
    """The last level that was measured. Over 1, the picture differs from the training data."""


@dataclass(frozen=True)
class GateEvent:
    """The gate has looked at some frames."""

    frame_numbers: Array
    confidence: Array
    entropy: Array
    admitted: Array


def notify(callback: Callable[[_Event], None], event: _Event) -> None:
    """A fault in the user's code must not end serving."""
    try:
        callback(event)
    except Exception as error:
        name = type(event).__name__
        _log.warning("The callback for a %s failed: %s", name, first_line(error), exc_info=True)
