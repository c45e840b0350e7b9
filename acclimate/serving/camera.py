"""`Camera`: a program's handle on one stream of frames, which has a norm state of its own."""

import logging
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, overload

import numpy as np

from acclimate.adapt.evidence.batch import DETECTED_BOX, WHOLE_FRAME
from acclimate.errors import InputError
from acclimate.graph.structure import Array
from acclimate.runtime.results import Prediction, Summary
from acclimate.runtime.sources.crops import crop_boxes
from acclimate.runtime.sources.pictures import Picture, prepare
from acclimate.serving.batcher import Request
from acclimate.serving.camera_state import CameraState, Outcome
from acclimate.serving.cameras import Cameras

_log = logging.getLogger(__name__)


class Camera:
    """Give it frames from one thread at a time. Any thread may pause it or reset it."""

    def __init__(self, state: CameraState, cameras: Cameras, classifier: object) -> None:
        self.name, self._state, self._cameras = state.name, state, cameras
        self._classifier = classifier  # which closes itself once nothing refers to it

    @overload
    def predict(self, frame_rgb: Picture) -> Prediction: ...
    @overload
    def predict(self, frame_rgb: Picture, *, boxes: Any) -> list[Prediction | None]: ...
    def predict(
        self, frame_rgb: Picture, *, boxes: Any = None
    ) -> Prediction | list[Prediction | None]:
        """For a Pillow image, or a uint8 array shaped (height, width, 3), of any size.

        With `boxes` (left, top, right, bottom; or a supervision `Detections`) it gives a prediction
        for each, and None for one with no area in the frame.
        """
        self._begin()
        if boxes is not None:
            crops = crop_boxes(frame_rgb, boxes, self._cameras.preprocessing)
            return self._predictions(self._serve(crops, are_boxes=True))
        (outcome,) = self._serve([self._prepared(frame_rgb)])
        self._state.note(outcome)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def predict_batch(self, frames_rgb: Iterable[Picture]) -> list[Prediction | None]:
        """None stands for a frame that can't be classified. If none can be, that is an error."""
        self._begin()
        prepared, outcomes = map(self._prepared, frames_rgb), []
        while batch := list(islice(prepared, self._cameras.batcher.batch_size)):
            outcomes += self._serve(batch)
        errors = [outcome for outcome in outcomes if isinstance(outcome, InputError)]
        if errors and len(errors) == len(outcomes):
            raise errors[0]
        return self._predictions(outcomes)

    def predict_prepared(self, frames_rgb: Array) -> list[Prediction | None]:
        """For uint8 frames that are already resized and cropped: (count, *size_hw, 3)."""
        self._begin()
        shape = (*self._cameras.preprocessing.size_hw, 3)
        if frames_rgb.dtype != np.uint8 or frames_rgb.shape[1:] != shape:
            raise InputError(
                f"prepared frames must be uint8, each shaped {shape}; "
                f"got {frames_rgb.dtype} shaped {frames_rgb.shape}"
            )
        return self._predictions(self._serve_array(frames_rgb, [WHOLE_FRAME]))

    def pause_learning(self, paused: bool = True) -> None:
        """The state that serves stays as it is, until this is called with False."""
        self._check_open()
        self._state.pause_learning(paused)

    def reset(self) -> None:
        """Forget all adaptation, and serve version 0 again."""
        self._check_open()
        self._state.reset()

    def summary(self) -> Summary:
        return self._state.counters.summary()

    def close(self) -> None:
        """Saves its state, and gives up its part of the budget."""
        if not self._state.is_closed:
            self._cameras.check_usable()
            self._cameras.close(self._state)

    def _check_open(self) -> None:
        self._cameras.check_usable()
        if self._state.is_closed:
            raise InputError(f"the camera {self.name} is closed; use it inside its `with` block")

    def _begin(self) -> None:
        self._check_open()
        self._state.start_clock()

    def _prepared(self, frame: Picture) -> Array | InputError:
        try:
            return prepare(frame, self._cameras.preprocessing)
        except InputError as error:
            return error

    def _serve(
        self, crops: Sequence[Array | InputError], *, are_boxes: bool = False
    ) -> list[Outcome]:
        usable = [crop for crop in crops if isinstance(crop, np.ndarray)]
        regions = [DETECTED_BOX] * len(usable) if are_boxes else [WHOLE_FRAME]
        served = iter(self._serve_array(np.stack(usable), regions) if usable else ())
        return [crop if isinstance(crop, InputError) else next(served) for crop in crops]

    def _serve_array(self, crops: Array, regions: list[int]) -> list[Outcome]:
        request = Request(self._state, crops, regions)
        self._cameras.batcher.serve([request])
        return request.outcomes

    def _predictions(self, outcomes: list[Outcome]) -> list[Prediction | None]:
        errors = [i for i, outcome in enumerate(outcomes) if isinstance(outcome, InputError)]
        self._state.error = None
        self._state.counters.unreadable += len(errors)
        if errors:
            first = errors[0]
            _log.warning("%s: no prediction at index %d: %s", self.name, first, outcomes[first])
        return [outcome if isinstance(outcome, Prediction) else None for outcome in outcomes]
