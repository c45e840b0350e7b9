"""Checks all that will run, from a bundle's files as written, against the user's own module."""

import logging

import torch

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import LOGITS, Manifest
from acclimate.export.networks import as_pruning_error
from acclimate.export.references import as_a_mismatch
from acclimate.export.runner import Runner
from acclimate.graph.program import Program
from acclimate.runtime.engines.availability import NO_ONNX_RUNTIME, has_onnx_runtime
from acclimate.runtime.engines.base import Engine
from acclimate.runtime.engines.choice import open_on_cpu
from acclimate.runtime.engines.self_check import check_classifier, check_odp, check_outputs

_log = logging.getLogger(__name__)


def verify(bundle: Bundle) -> None:
    """Raises PruningError if only the pruned model is at fault."""
    manifest, reference = bundle.manifest, bundle.reference
    with as_a_mismatch():
        with _open_classifier(bundle) as engine:
            check_classifier(engine, bundle)
        if not manifest.why_no_learning:
            (logits,) = Program(bundle.graph("trainable"), [LOGITS])(torch.tensor(reference.frames))
            check_outputs("its logits in the sidecar", logits.numpy(), reference.logits)
    if not manifest.why_no_pruned_model:
        with as_pruning_error("it failed its check"), open_on_cpu(bundle.graph("odp")) as engine:
            check_odp(engine, bundle)


def report_missing_parts(manifest: Manifest) -> None:
    if reason := manifest.why_no_learning:
        _log.warning(
            "The bundle serves but can't adapt, and the pytorch engine can't run it: %s", reason
        )
        if not has_onnx_runtime():
            _log.warning("It can't serve on this machine's CPU, as %s", NO_ONNX_RUNTIME)
    elif reason := manifest.why_no_pruned_model:
        _log.warning("The bundle has no pruned model, so motta needs --no-odp: %s", reason)


def _open_classifier(bundle: Bundle) -> Engine:
    graph = bundle.graph("classifier")
    if bundle.manifest.why_no_learning and not has_onnx_runtime():
        return Runner(graph)  # no engine of this CPU can run it, but one elsewhere may
    return open_on_cpu(graph, bundle.source_engine_weights)
