"""Losses without labels."""

from torch import Tensor

from acclimate.adapt.methods import Recipe


def entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(dim=1)
    return -(log_p.exp() * log_p).sum(dim=1)


def sparse_cl(logits: Tensor, top_weight: float, skipped: int, negatives: int) -> Tensor:
    """Raise the top logit; skip some runners-up, which may be right, and lower the next (k-NL)."""
    ranked = logits.topk(1 + skipped + negatives, dim=1).values
    return -top_weight * ranked[:, 0] + (1 - top_weight) * ranked[:, 1 + skipped :].sum(dim=1)


def batch_loss(logits: Tensor, weights: Tensor, recipe: Recipe) -> Tensor:
    loss = frame_losses(logits, recipe).dot(weights)
    if recipe.loss == "information":
        # Less the entropy of the mean prediction, so that one class for everything is no minimum.
        mean = weights @ logits.softmax(dim=1)
        loss = loss + mean.dot((mean + 1e-12).log())
    return loss


def frame_losses(logits: Tensor, recipe: Recipe) -> Tensor:
    match recipe.loss:
        case "entropy" | "information":
            return entropy(logits)
        case "weighted-entropy":
            assert recipe.entropy_margin is not None
            entropies = entropy(logits)
            return entropies * (recipe.entropy_margin - entropies.detach()).exp()
        case "pseudo-label":
            return -logits.log_softmax(dim=1).amax(dim=1)
        case "sparse-cl":
            return sparse_cl(
                logits, recipe.top_weight, recipe.skipped_classes, recipe.negative_classes
            )
