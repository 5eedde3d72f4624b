"""How a worker's answers reach the loop: large arrays in shared memory, and the rest in a pipe.

Fresh memory costs more than the copy into it, so a segment is used again once the loop has dropped
every array in it.
"""

import contextlib
import io
import mmap
import os
import pickle
import queue
import socket
import sys
import tempfile
import threading
import weakref
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from treadle.core import frameworks

_LEAST_SHARED_BYTES = 1 << 15
_ALIGNMENT = 64  # PyTorch's own. Some kernels give other bits at another.
_MOST_SEGMENTS = 48
"""For each worker. A segment keeps a file open."""
_MOST_LENT = 16
"""If the script holds on to more batches than this, further ones are copied out."""


def memory_file(name: str) -> int:
    """The descriptor of a new file without a path, for processes to map."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    # Conda builds Python for a C library that lacks that call.
    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())


class Sender:
    """The worker's end. A thread writes, so that loading goes on while the pipe is full."""

    def __init__(self, pipe: Connection) -> None:
        self._segments: list[mmap.mmap] = []
        self.free: set[int] = set()
        self._replies: queue.SimpleQueue[tuple[bytes, int | None]] = queue.SimpleQueue()
        """Each message, and the file of a segment that the loop has yet to see."""
        threading.Thread(target=self._write_all, args=(pipe,), daemon=True).start()

    def send(self, value: Any) -> None:
        pickled, buffers = pickle_apart(value, _LEAST_SHARED_BYTES)
        spans, size = lay_out([buffer.nbytes for buffer in buffers])
        number, descriptor = self._segment(size) if buffers else (None, None)
        if number is not None:
            for (start, stop), buffer in zip(spans, buffers, strict=True):
                self._segments[number][start:stop] = buffer
        parts = [*map(bytearray, buffers)] if number is None else spans
        message = pickle.dumps((pickled, number, descriptor is not None, parts))
        self._replies.put((message, descriptor))

    def _write_all(self, pipe: Connection) -> None:
        with contextlib.suppress(OSError):
            while True:
                message, descriptor = self._replies.get()
                pipe.send_bytes(message)
                del message  # It may hold a whole batch.
                if descriptor is not None:
                    with _socket(pipe) as channel:
                        socket.send_fds(channel, [b"\0"], [descriptor])
                    os.close(descriptor)

    def _segment(self, size: int) -> tuple[int | None, int | None]:
        """The number of a segment to fill, and its file if it is new."""
        fitting = [number for number in self.free if len(self._segments[number]) >= size]
        if fitting:
            self.free.remove(number := min(fitting))
            return number, None
        if sys.platform != "linux" or (len(self._segments) == _MOST_SEGMENTS and not self.free):
            return None, None
        descriptor = memory_file("treadle-batch")
        # Batches vary in size, and pages that are never written cost nothing.
        os.ftruncate(descriptor, 2 * size)
        number = self.free.pop() if self.free else len(self._segments)
        self._segments[number : number + 1] = [mmap.mmap(descriptor, 0)]
        return number, descriptor


class Receiver:
    """The loop's end."""

    def __init__(self) -> None:
        self._segments: dict[int, mmap.mmap] = {}
        self._dropped: deque[int] = deque()
        self._lent = 0

    def freed(self) -> list[int]:
        """The segments that the worker may fill again, each told once."""
        numbers = [self._dropped.popleft() for _ in range(len(self._dropped))]
        self._lent -= len(numbers)
        return numbers

    def receive(self, pipe: Connection) -> Any:
        pickled, number, is_new, parts = pipe.recv()
        if is_new:
            with _socket(pipe) as channel:
                _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
            if not descriptors:
                raise OSError("A batch could not be received. Too many files may be open.")
            self._segments[number] = mmap.mmap(descriptors[0], 0)
            os.close(descriptors[0])
        if number is not None:
            memory = np.frombuffer(self._segments[number], np.uint8, parts[-1][1])
            weakref.finalize(memory, self._dropped.append, number).atexit = False
            self._lent += 1
            if self._lent - len(self._dropped) > _MOST_LENT:
                memory = _aligned_copy(memory)
            parts = [memory[start:stop] for start, stop in parts]
        return pickle.loads(pickled, buffers=parts)

    def close(self) -> None:
        """A segment lives on for as long as an array in it does, and no longer."""
        self._segments.clear()


def _aligned_copy(memory: Any) -> Any:
    room = np.empty(len(memory) + _ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % _ALIGNMENT :][: len(memory)]
    copy[:] = memory
    return copy


def _socket(pipe: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(pipe.fileno()))


def pickle_apart(value: Any, least: float) -> tuple[bytes, list[memoryview]]:
    """A pickle, and the buffers of at least `least` bytes, which are left out of it."""
    file, buffers = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < least:
            return True
        buffers.append(buffer.raw())
        return False

    _ByValue(file, 5, buffer_callback=stays_inside).dump(value)
    return file.getvalue(), buffers


def lay_out(sizes: list[int]) -> tuple[list[tuple[int, int]], int]:
    """Where buffers of these sizes start and stop in aligned memory, and how much they need."""
    spans, end = [], 0
    for size in sizes:
        spans.append((end, end + size))
        end += size + -size % _ALIGNMENT
    return spans, end


class _ByValue(pickle.Pickler):
    """Hands over an array's own elements as one buffer, and not all that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.forc:
            return value.copy().__reduce_ex__(5)
        framework = frameworks.owner(value)
        return (framework and framework.reduce(value)) or NotImplemented
