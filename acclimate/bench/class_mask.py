"""A bundle that knows only some of its classes, for predicting and for learning."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from acclimate.bundle.folder import Bundle, write_bundle
from acclimate.bundle.manifest import LOGITS
from acclimate.graph.structure import Graph, Node


def with_classes(bundle: Bundle, classes: list[int], folder: Path) -> Bundle:
    """Written into the empty `folder`. The ODP score still ranges over all classes."""
    manifest, reference = bundle.manifest, bundle.reference
    manifest = msgspec.structs.replace(
        manifest,
        class_names=tuple(manifest.class_names[index] for index in classes),
        class_ids=manifest.class_ids and tuple(manifest.class_ids[index] for index in classes),
    )
    reference = replace(
        reference,
        logits=reference.logits[:, classes],
        perturbed_logits=reference.perturbed_logits[:, classes],
    )
    graphs = {name: _masked(bundle.graph(name), classes) for name in ("trainable", "classifier")}
    if not manifest.why_no_pruned_model:
        graphs["odp"] = bundle.graph("odp")
    write_bundle(folder, manifest, graphs, bundle.weights, reference)
    return Bundle(folder)


def _masked(graph: Graph, classes: list[int]) -> Graph:
    head, every = graph.producers()[LOGITS], f"{LOGITS}/unmasked"
    indices = graph.constant(f"{LOGITS}/classes", np.array(classes))
    at = graph.nodes.index(head)
    graph.nodes[at : at + 1] = [
        replace(head, outputs=(every,)),
        Node("Gather", (every, indices), (LOGITS,), {"axis": 1}),
    ]
    graph.outputs = [
        replace(p, shape=(len(classes),)) if p.name == LOGITS else p for p in graph.outputs
    ]
    return graph
