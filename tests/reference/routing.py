"""Expert parallelism, one token at a time. Lists have an entry for each rank."""

import torch


def members(ids, expert):
    """The `(rank, token)` pairs that chose `expert`, in the order of its rows."""
    return [
        (rank, token)
        for rank, choices in enumerate(ids)
        for token, chosen in enumerate(choices.tolist())
        if expert in chosen
    ]


def combine(apply, x, ids, weights, per_rank, *, scale=1.0, residual=None):
    """One rank's result, rounded where specified. `apply(expert, row)` runs an expert."""
    rows = []
    for row, chosen, factors in zip(x, ids.tolist(), weights.float(), strict=True):
        total = torch.zeros(row.shape)
        for owner in sorted({expert // per_rank for expert in chosen if expert >= 0}):
            part = torch.zeros(row.shape)
            for expert, factor in zip(chosen, factors, strict=True):
                if expert // per_rank == owner:
                    part += factor * apply(expert, row).float()
            total += part.to(x.dtype).float()
        rows.append(total * scale)
    result = torch.stack(rows) if rows else x.float()
    return (result if residual is None else result + residual.float()).to(x.dtype)


def mixture(outputs, ids, weights):
    """Each token's weighted sum, in float64, of `outputs [experts, tokens, hidden]`."""
    chosen = ids == torch.arange(len(outputs))[:, None, None]
    return ((chosen * weights.double()).sum(2, keepdim=True) * outputs).sum(0)


def weighted_sum(y, rows, weights, scale=1.0, shared=None):
    """In fp32, in the order of the choices, and rounded once. A row of -1 adds nothing."""
    total = torch.zeros(len(rows), y.shape[1])
    for row, weight in zip(rows.T, weights.float().T, strict=True):
        total += torch.where((row >= 0)[:, None], weight[:, None] * y[row].float(), 0)
    total *= scale
    return (total if shared is None else total + shared.float()).to(y.dtype)
