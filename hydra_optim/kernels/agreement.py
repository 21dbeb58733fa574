"""Lets all ranks make the same choice without a collective call.

Two sets of kernels differ in the last bit, so replicas that chose differently would drift apart.
A collective would hang if some rank never asked, as when only rank 0 has this optimizer. So the
ranks vote through the store that their process group was set up with.
"""

import contextlib
import datetime
from typing import Any

import torch.distributed as dist

from hydra_optim import private_api

PATIENCE = datetime.timedelta(seconds=60)
"""How long a rank that voted yes waits for the others, which may never ask."""


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def all_agree(question: str, vote: bool) -> bool:
    """True unless a rank has voted no in time. The first answer stands, for all who ask later."""
    if not has_other_ranks():
        return vote
    private_api.check("default_store")
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"hydra_optim/{question}", c10d._get_default_store())
    if vote:
        is_new = store.add(f"rank {dist.get_rank()}", 1) == 1  # a rank may have several devices
        if store.add("votes", int(is_new)) < dist.get_world_size():
            with contextlib.suppress(RuntimeError):  # how every kind of store says that time is up
                store.wait(["answer"], PATIENCE)
    answer: bytes = store.compare_set("answer", "", "yes" if vote else "no")
    return answer == b"yes"
