"""What a `Stream` costs: time beside a `DataLoader`, items read, memory and open files.

    python benchmarks/streams.py

Every figure is a ratio within this run. It exits with 1 if a target is missed.
"""

import functools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import treadle

BATCH, WORKERS, SHARDS = 64, 2, 8
ROUNDS, WARM_UP, STEPS = 3, 10, 30


def images(number, epoch):
    while True:
        yield np.full((3, 224, 224), number, np.float32), number


def per_step(advance):
    """The training thread's wall and CPU seconds for a batch, when a step takes no time."""
    advance(WARM_UP)
    wall, cpu = time.perf_counter(), time.thread_time()
    advance(STEPS)
    return (time.perf_counter() - wall) / STEPS, (time.thread_time() - cpu) / STEPS


def time_loader():
    import torch.utils.data

    class Images(torch.utils.data.IterableDataset):
        def __iter__(self):
            return images(torch.utils.data.get_worker_info().id, 0)

    batches = iter(torch.utils.data.DataLoader(Images(), BATCH, num_workers=WORKERS))
    return per_step(lambda steps: [next(batches)[0].shape for _ in range(steps)])


def time_stream():
    shards = [functools.partial(images, number) for number in range(SHARDS)]
    data = treadle.Stream(*shards, batch_size=BATCH, workers=WORKERS)
    return per_step(treadle.Run(lambda batch: None, data, sinks=[]).train)


def count_items(shards):
    """The share of an epoch's items that this process reads."""
    import torch  # noqa: F401  It joins the processes.

    read = 0

    def shard(epoch):
        nonlocal read
        for item in range(100):
            read += 1
            yield item

    data = treadle.Stream(*[shard] * shards, batch_size=BATCH, shuffle_buffer=50)
    treadle.Run(lambda batch: None, data, sinks=[]).fit(epochs=1)
    return read / (100 * shards)


def peak_kilobytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_memory(shards):
    """The growth of the peak memory in MB, and the most open files, with items of 1 kB."""
    files = []

    def shard(epoch):
        with open(os.devnull):
            files.append(len(os.listdir("/proc/self/fd")))
            yield from (os.urandom(1000) for _ in range(1500))

    before = peak_kilobytes()
    data = treadle.Stream(*[shard] * shards, batch_size=32, shuffle_buffer=1000, collate=len)
    # Enough for the first shards to end, and for others to take their places.
    treadle.Run(lambda batch: None, data, sinks=[]).train(5000)
    return (peak_kilobytes() - before) / 1024, max(files)


def in_processes(fn, argument, count=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    group = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (group if count > 1 else {})
    command = [sys.executable, __file__, fn.__name__, str(argument)]
    children = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(count)
    ]
    return [json.loads(child.communicate()[0]) for child in children]


def main():
    rounds = [(time_stream(), time_loader()) for _ in range(ROUNDS)]
    rows = []
    for at, (clock, target) in enumerate([("wall", 1.1), ("CPU", None)]):
        ours, theirs = (statistics.median(each[side][at] for each in rounds) for side in (0, 1))
        text = f"{ours * 1e3:.1f} ms against a DataLoader's {theirs * 1e3:.1f}"
        rows.append((f"The training thread's {clock} time", ours / theirs, target, text))
    for count, shards, target in ((2, 16, 1.15), (4, 64, 1.15), (2, 24, None)):
        most = max(in_processes(count_items, shards, count))
        name = f"Items read by one of {count} processes, of {shards} shards"
        rows.append((name, most * count, target, f"{most:.0%} of them"))
    (few,), (many,) = (in_processes(measure_memory, shards) for shards in (100, 1000))
    for name, small, large in zip(("Memory in MB", "Open files"), few, many, strict=True):
        text = f"{small:.0f} and {large:.0f}"
        rows.append((f"{name}, from 100 shards to 1,000", large / small, 1.15, text))
    for name, ratio, target, text in rows:
        print(f"{name}: {ratio:.2f}× ({text}){f', target {target}×' if target else ''}")
    return any(target and ratio > target for _, ratio, target, _ in rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    print(json.dumps(globals()[sys.argv[1]](int(sys.argv[2]))))
