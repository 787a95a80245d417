"""Choose one option for each layer within a budget: bits for a palette, or int8 against float."""

import numpy as np

_STEPS = 4096


def least_within(budget: float, costs: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """An option for each row, whose costs add up to no more than the budget, with the least loss together.

    Of the partial choices that cost about the same, only the best goes on.
    """
    costs, budget = costs - costs.min(1, keepdims=True), budget - costs.min(1).sum()
    order, width = np.argsort(costs.max(1), kind="stable"), costs.shape[1]
    cost, loss, trail = np.zeros(1), np.zeros(1), []
    for row in order:
        cost, loss = np.add.outer(cost, costs[row]).ravel(), np.add.outer(loss, losses[row]).ravel()
        kept = np.lexsort((loss, cost))
        kept = kept[cost[kept] <= budget]
        kept = kept[loss[kept] < np.minimum.accumulate(np.append(np.inf, loss[kept][:-1]))]
        if len(kept) > _STEPS:
            step = np.ceil(cost[kept] * _STEPS / cost[kept[-1]])
            kept = kept[np.append(step[1:] != step[:-1], True)]
        cost, loss = cost[kept], loss[kept]
        trail.append(kept)
    chosen, at = np.zeros(len(costs), int), len(cost) - 1
    for row, kept in zip(order[::-1], trail[::-1], strict=True):
        at, chosen[row] = divmod(int(kept[at]), width)
    return chosen
