"""Joining the process group that `torchrun` describes in the environment."""

import atexit
import os
import sys
import time
import uuid

import torch
import torch.distributed as dist

from treadle.core.distributed import launched_size, rendezvous, under_torchrun


def join() -> bool:
    """Join if a launcher asks for it and the script has not. Say whether there is a group."""
    if not dist.is_available():
        return False
    if dist.is_initialized():
        return True
    if launched_size() == 1 and not under_torchrun():
        return False
    rendezvous("Start the script with torchrun, or unset WORLD_SIZE to train on one process.")
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"treadle/{_attempt(store, rank, size)}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave, os.getpid())
    return True


def _attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that only the processes of this attempt know.

    `torchrun` keeps its store over restarts, where dead workers' addresses would be found. Its
    restart count is no help, as it differs from node to node. So each process leaves a fresh
    name, and the main one answers under that name until all have confirmed.
    """
    mine = uuid.uuid4().hex
    if rank:
        store.set(f"treadle/asks/{rank}", mine)
        attempt = store.get(f"treadle/answer/{mine}").decode()
        store.set(f"treadle/{attempt}/heard/{rank}", "")
        return attempt
    waiting = set(range(1, size))
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    while waiting := {r for r in waiting if not store.check([f"treadle/{mine}/heard/{r}"])}:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The processes {sorted(waiting)} never joined. See their output.")
        for other in waiting:
            if store.check([f"treadle/asks/{other}"]):
                store.set(f"treadle/answer/{store.get(f'treadle/asks/{other}').decode()}", mine)
        time.sleep(0.01)
    return mine


def _leave(pid: int) -> None:
    # After an error the others may be stuck in a collective, which closing would wait for.
    if os.getpid() == pid and dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
