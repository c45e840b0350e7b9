"""A run's status as Prometheus metrics, and as a health check."""

from collections.abc import Callable, Iterator
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from acclimate.adapt.policy.guard import Verdict
from acclimate.serving.status import CameraStatus, Status
from acclimate.view.server import printable

_LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)

# A counter's name ends in _total.
_PER_CAMERA: dict[str, tuple[str, Callable[[CameraStatus], float | None]]] = {
    "frames_total": ("Frames served", lambda c: c.counters.frames),
    "dropped_frames_total": ("Live frames that a newer one replaced", lambda c: c.counters.dropped),
    "source_errors_total": ("Unreadable frames and outages", lambda c: c.counters.unreadable),
    "admitted_frames_total": ("Frames that the gate let in", lambda c: c.counters.admitted),
    "confidence_total": (
        "The sum of the served frames' confidences",
        lambda c: c.counters.confidence,
    ),
    "camera_up": ("1 while it serves frames", lambda c: c.is_up),
    "state_version": ("The norm state that serves; 0 is the source model", lambda c: c.version),
    "shift_level": ("Over 1 when the picture differs from the training data", lambda c: c.shift),
    "learning_paused": ("1 while learning is paused", lambda c: c.paused),
}


def registry_for(status: Callable[[], Status]) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StatusCollector(status))
    return registry


def health(status: Status) -> dict[str, Any]:
    """One dead camera is no reason for a supervisor to restart the rest."""
    up = sum(camera.is_up for camera in status.cameras)
    is_whole = up == len(status.cameras) and not status.sidecar_failure
    return {
        "status": "down" if not up else "ok" if is_whole else "degraded",
        "cameras": len(status.cameras),
        "cameras_up": up,
        "sidecar_failure": status.sidecar_failure,
    }


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        cameras = {printable(camera.name): camera for camera in status.cameras}
        for name, (meaning, read) in _PER_CAMERA.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"acclimate_{name}", meaning, labels=["camera"])
            for label, camera in cameras.items():
                if (value := read(camera)) is not None:
                    family.add_metric([label], float(value))
            yield family
        decisions = CounterMetricFamily(
            "acclimate_guard_decisions", "The guard's rulings", labels=["camera", "verdict"]
        )
        latency = HistogramMetricFamily(
            "acclimate_latency_seconds", "A frame's batch in the engine", labels=["camera"]
        )
        for label, camera in cameras.items():
            for verdict in get_args(Verdict):
                decisions.add_metric([label, verdict], camera.counters.verdicts[verdict])
            counts = camera.counters.latencies.counts()
            buckets = [
                (name, sum(frames for seconds, frames in counts if seconds <= float(name)))
                for name in (*map(str, _LATENCY_BOUNDS), "+Inf")
            ]
            latency.add_metric([label], buckets, sum(seconds * n for seconds, n in counts))
        yield decisions
        yield latency
        is_up = status.sidecar_failure is None
        yield GaugeMetricFamily("acclimate_sidecar_up", "0 while it is being restarted", is_up)
        yield CounterMetricFamily(
            "acclimate_sidecar_restarts", "Times that it failed", status.sidecar_restarts
        )
