"""How often FP16 and FP32 name the same class: python -m benchmarks.fp16_agreement MODEL PHOTOS

FP16 runs in PyTorch's half arithmetic. ONNX Runtime on a CPU would compute most of it in FP32.
"""

import sys
from contextlib import nullcontext

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from acclimate import Bundle
from acclimate.bundle.manifest import CLASS_INDEX
from acclimate.models import open_model
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.pictures import read_still


class HalfProductsInSingle(TorchDispatchMode):
    """FP16 in and out with FP32 sums, as tensor cores work. A CPU's own FP16 is very slow."""

    _aten = torch.ops.aten
    _PRODUCTS = (_aten.convolution, _aten.convolution_backward, _aten.mm, _aten.addmm, _aten.bmm)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket not in self._PRODUCTS or args[0].dtype != torch.float16:
            return function(*args, **(kwargs or {}))
        results = function(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, torch.Tensor.half, results)


def sample_photos(bundle: Bundle, folder: str, count: int) -> np.ndarray:
    files = np.random.default_rng(0).choice(Source(folder).files, count, replace=False)
    return np.stack([read_still(file, bundle.manifest.preprocessing) for file in files])


def agreements(bundle: Bundle, photos: np.ndarray) -> list[int]:
    """The count of photos, for the source model and after a swap to a perturbed state."""
    counts, batches = [], np.array_split(photos, len(photos) // 8)
    with (
        nullcontext() if torch.cuda.is_available() else HalfProductsInSingle(),
        choose_engine("onnxruntime").open_classifier(bundle) as single,
        choose_engine("pytorch", "fp16").open_classifier(bundle) as half,
    ):
        for state in (bundle.source_state, bundle.source_state.perturbed(seed=1, spread=0.02)):
            classes = []
            for engine in (single, half):
                engine.refresh(bundle.engine_weights(state))
                classes.append(np.concatenate([engine.run(b, [CLASS_INDEX])[0] for b in batches]))
            counts.append(int(np.sum(classes[0] == classes[1])))
    return counts


if __name__ == "__main__":
    bundle = open_model(sys.argv[1])
    source, swapped = agreements(bundle, sample_photos(bundle, sys.argv[2], 200))
    print(f"Of 200 photos, {source} agree as built and {swapped} after a swap")
