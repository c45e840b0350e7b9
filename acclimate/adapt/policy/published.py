"""The published methods' schedule: every round ends in one update on the buffer."""

from acclimate.adapt.evidence.scores import SourceScores
from acclimate.adapt.evidence.summary import Evidence
from acclimate.adapt.policy.base import Check, History, Plan, Policy, Step, serve_source
from acclimate.adapt.policy.guard import Action, Guard


class PublishedPolicy(Policy):
    def _schedule(self, evidence: Evidence, history: History) -> tuple[Step, History]:
        batches = (tuple(range(evidence.buffered)),) if evidence.buffered else ()
        probes = evidence.probes if self.recipe.guarded else ()
        if self.recipe.guarded and not evidence.this_round:
            return Action("hold", "the frames show nothing"), history
        can_be_judged = probes or not self.recipe.guarded
        if can_be_judged and (batches or (probes and evidence.version)):
            return Check("the round has ended", evidence, history, probes, batches), history
        return None, history

    def plan(self, check: Check, source: SourceScores | None) -> Plan:
        if source is None:
            return Plan(None, blends=(None, None))
        guard = Guard.on(check.probes, source, check.evidence.version, self.class_count)
        if guard.shift < 1 and not guard.is_varied:
            reason = f"there are few scenes, and no shift (level {guard.shift:.2f})"
            return Plan(guard, serve_source(check.evidence, reason), is_shifted=False)
        if rollback := guard.judge_served():
            return Plan(guard, rollback)
        return Plan(guard, blends=(None, None) if check.batches else ())
