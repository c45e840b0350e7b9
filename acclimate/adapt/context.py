"""What the cameras of one classifier share: the policy, the sidecar, the budget and the threads."""

import time
from concurrent.futures import ThreadPoolExecutor

from acclimate.adapt.evidence.collectors import BufferCollector, Collector, SceneCollector
from acclimate.adapt.methods import Recipe
from acclimate.adapt.policy.auto import AutoPolicy
from acclimate.adapt.policy.budget import Budget
from acclimate.adapt.policy.published import PublishedPolicy
from acclimate.adapt.sidecar.messages import SidecarSettings
from acclimate.adapt.sidecar.supervisor import Sidecar
from acclimate.bundle.folder import Bundle
from acclimate.runtime.engines.base import Engine

# Cameras whose slow swaps or callbacks can overlap. A thread starts only when it is needed.
SWAP_THREADS = 8


class AdaptationContext:
    def __init__(
        self,
        bundle: Bundle,
        recipe: Recipe,
        settings: SidecarSettings,
        odp_engine: Engine | None,
        seed: int,
    ) -> None:
        self.bundle, self.lockstep = bundle, settings.lockstep
        self._odp_engine, self._seed, self._is_auto = odp_engine, seed, recipe.method == "auto"
        batch_norms = sum(layer.kind == "batch" for layer in bundle.manifest.norms)
        policy = AutoPolicy if self._is_auto else PublishedPolicy
        self.policy = policy(recipe, len(bundle.manifest.class_names), batch_norms)
        self.budget = Budget(recipe.budget, time.monotonic())
        # Evidence, budgets and the ODP engine belong to this one thread, and so need no lock.
        # It never waits for the sidecar or for a swap.
        self.policy_thread = ThreadPoolExecutor(1, "acclimate-policy")
        self.swap_threads = ThreadPoolExecutor(SWAP_THREADS, "acclimate-swap")
        self.sidecar = Sidecar(bundle, self.policy, settings)

    def new_collector(self) -> Collector:
        recipe = self.policy.recipe
        if self._is_auto:
            return SceneCollector(recipe)
        return BufferCollector(recipe, self.bundle.manifest, self._odp_engine, self._seed)

    def close(self) -> None:
        self.sidecar.close()
        self.policy_thread.shutdown(cancel_futures=True)
        self.swap_threads.shutdown(cancel_futures=True)
