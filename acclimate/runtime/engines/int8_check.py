"""Serves a camera in INT8 only where that has been seen to agree with floating point.

INT8 has fixed steps, so it fails first on pictures with little contrast. The evidence is
therefore kept for each band of contrast, and a frame is judged by its own band's.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from acclimate.bundle.manifest import LOGITS
from acclimate.graph.structure import Array

# In points of accuracy. The promise is 2, and an estimate from few frames needs a margin.
MOST_LOSS, _LOSS_TO_RESUME = 1.5, 1.0
_FEWEST_FRAMES, _MOST_FRAMES = 8, 32
_FRAMES_BETWEEN_CHECKS = 128
_CHECKS_AFTER_A_SWAP, _CHECKS_AFTER_A_BAD_FRAME = 4, 8
# A frame's standard deviation, of 255. Nine photographs in ten are over the last.
_CONTRASTS = (3, 6, 12, 24)

_log = logging.getLogger(__name__)


def expected_loss(exact: Array, rounded: Array) -> Array:
    """For each frame, the points of accuracy that errors like those of `rounded` cost on average.

    Counting changed answers would take thousands of frames. Errors of a given size flip near-ties
    at a known rate, and the cost of that is half the KL divergence between two contending classes.
    """
    rows, top = np.arange(len(exact)), exact.argmax(1)
    rival = np.where(top[:, None] == np.arange(exact.shape[1]), -np.inf, rounded).argmax(1)
    pairs = [np.stack([logits[rows, top], logits[rows, rival]]) for logits in (exact, rounded)]
    with np.errstate(invalid="ignore"):
        totals = [np.logaddexp(*pair) for pair in pairs]
        log_p, log_q = (pair - total for pair, total in zip(pairs, totals, strict=True))
        share = np.exp(totals[0] - exact[rows, top]) / np.exp(exact.T - exact[rows, top]).sum(0)
        divergence = (np.exp(log_p) * (log_p - log_q)).sum(0)
    return np.asarray(100 * np.nan_to_num(share * np.minimum(divergence / 2, 1), nan=1))


def contrast_bands(frames: Array) -> list[int]:
    """0 for ordinary frames, and further from 0 for flatter ones: under it if dark."""
    step = max(1, min(frames.shape[1:3]) // 16)
    green = frames[:, ::step, ::step, 1].astype(np.float32)
    flatness = len(_CONTRASTS) - np.searchsorted(_CONTRASTS, green.std((1, 2)))
    bands: list[int] = np.where(green.mean((1, 2)) < 128, -flatness, flatness).tolist()
    return bands


class _Evidence:
    def __init__(self) -> None:
        self.losses: deque[float] = deque(maxlen=_MOST_FRAMES)
        self.agrees: bool | None = None  # None until there is enough to tell

    def add(self, loss: float) -> None:
        """A clear case is decided early."""
        self.losses.append(loss)
        count, total = len(self.losses), sum(self.losses)
        limit = _LOSS_TO_RESUME if self.agrees is False else MOST_LOSS
        if total > limit * _MOST_FRAMES:
            self.agrees = False
        elif count >= _FEWEST_FRAMES and total / count <= limit * count / _MOST_FRAMES:
            self.agrees = True


class Int8Check:
    """One camera's. It goes frame by frame, so the batch size changes no result."""

    def __init__(self, camera: str) -> None:
        self._camera = camera
        self._evidence: defaultdict[int, _Evidence] = defaultdict(_Evidence)
        self._version = self._checks_due = self._unchecked = 0

    def review(
        self,
        frames: Array,
        version: int,
        outputs: dict[str, Array],
        run_in_float: Callable[[Array], dict[str, Array]],
    ) -> int:
        """Replaces INT8's `outputs` for the frames that it compares, and returns their count."""
        if version != self._version:
            self._version, self._checks_due = version, _CHECKS_AFTER_A_SWAP
        bands, exact, compared = contrast_bands(frames), {}, 0

        def compute(places: list[int]) -> None:
            results = run_in_float(frames[places])
            losses = expected_loss(results[LOGITS], outputs[LOGITS][places])
            for row, place in enumerate(places):
                exact[place] = losses[row], {name: results[name][row] for name in outputs}

        if doubted := [i for i, band in enumerate(bands) if not self._evidence[band].agrees]:
            compute(doubted)
        for place, band in enumerate(bands):
            self._unchecked += 1
            is_due = self._checks_due or self._unchecked >= _FRAMES_BETWEEN_CHECKS
            if self._evidence[band].agrees and not is_due:
                continue
            if place not in exact:
                compute([place])
            loss, results = exact[place]
            for name, value in results.items():
                outputs[name][place] = value
            self._record(band, float(loss))
            compared += 1
        return compared

    def _record(self, band: int, loss: float) -> None:
        evidence = self._evidence[band]
        agreed = evidence.agrees
        if agreed:
            is_first_bad = loss > 2 * MOST_LOSS and not self._checks_due
            self._checks_due = _CHECKS_AFTER_A_BAD_FRAME if is_first_bad else self._checks_due - 1
            self._checks_due, self._unchecked = max(self._checks_due, 0), 0
        evidence.add(loss)
        kind = "ordinary" if not band else "dark" if band < 0 else "washed-out"
        if evidence.agrees is False and agreed is not False:
            _log.warning(
                "%s: INT8 would lose about %.1f points on some %s frames, so those are served in "
                "floating point, which is slower",
                *(self._camera, np.mean(evidence.losses), kind),
            )
        elif evidence.agrees and agreed is False:
            _log.info(
                "%s: INT8 agrees again on those %s frames, and serves them", self._camera, kind
            )
