"""The loop's exchanges between the processes of `jax.distributed`, over sockets of their own.

A collective of XLA's would wait for the steps that are on the device, and a checkpoint's writer
could not make one from its own thread. So the main process passes the values on.
"""

import contextlib
import functools
import json
import operator
import pickle
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any, TypeVar

from treadle.core.distributed import Group, JoinedGroup, pickled
from treadle.errors import StepError, UsageError

T = TypeVar("T")

LOOPBACK = ("127.0.0.1", "localhost")
_CHANNELS = 3
_CONNECT_SECONDS = 120


class _Channel:
    """Rounds, in each of which every process sends a value and gets those of all."""

    def __init__(self, connection: Connection, rank: int) -> None:
        self._connection, self._rank = connection, rank
        self._unread = 0
        self._gone: str | None = None

    def send(self, value: T) -> Callable[[], list[T]]:
        """Begin a round. The function that ends it cannot be called after the next has begun."""
        # If the main process has gone, receiving says so.
        with contextlib.suppress(OSError):
            self._connection.send(pickled(value))
        self._unread += 1
        return functools.partial(self._receive, value)

    def _receive(self, own: T) -> list[T]:
        while self._unread and self._gone is None:
            # These bytes come from the run's own processes, which proved that they have its key.
            reply = _received(self._connection)
            self._unread -= 1
            if not isinstance(reply, list):
                self._gone = reply or "Process 0 has ended."
        if self._gone is not None:
            raise StepError(f"{self._gone} See its output.")
        return [own if n == self._rank else pickle.loads(each) for n, each in enumerate(reply)]

    def leave(self, cause: str) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(f"Process {self._rank} {cause}.")


class SocketGroup(JoinedGroup):
    def __init__(self, rank: int, size: int, channels: Sequence[_Channel]) -> None:
        self.rank, self.size, self._channels = rank, size, channels

    def gather(self, value: T) -> list[T]:
        return self._channels[0].send(value)()

    def add_up(self, numbers: list[float]) -> list[float]:
        return [sum(column) for column in zip(*self.gather(numbers), strict=True)]

    def post_flags(self, flags: int) -> Callable[[], int]:
        receive = self._channels[1].send(flags)
        return lambda: functools.reduce(operator.or_, receive())

    def side_channel(self) -> Group:
        return SocketGroup(self.rank, self.size, self._channels[2:])

    def leave(self, cause: str) -> None:
        """Tell the processes that wait for this one, now or later, that they wait in vain."""
        for channel in self._channels:
            channel.leave(cause)


def connect(rank: int, size: int, host: str, from_main: Callable[[bytes], bytes]) -> SocketGroup:
    """Join the others. `host` is the main process's name for itself.

    `from_main` gives every process the main one's text: where it listens, and a fresh key.
    """
    invitation = b""
    if rank == 0:
        family, *_, found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        both = socket.has_dualstack_ipv6() and host not in LOOPBACK
        server = socket.create_server(
            (str(found[0]) if host in LOOPBACK else "", 0),
            family=socket.AF_INET6 if both else family,
            backlog=size * _CHANNELS,
            dualstack_ipv6=both,
        )
        key = secrets.token_hex()
        threading.Thread(target=_admit, args=[server, key, size], daemon=True).start()
        invitation = json.dumps([host, server.getsockname()[1], key]).encode()
    host, port, key = json.loads(from_main(invitation))
    channels = []
    for number in range(_CHANNELS):
        try:
            connection = _opened(socket.create_connection((host, port), _CONNECT_SECONDS))
        except OSError as error:
            raise UsageError(
                f"Process {rank} cannot reach the first at {host}, port {port}: {error}. Set "
                "MASTER_ADDR there to an address at which all can reach it."
            ) from error
        answer_challenge(connection, key.encode())
        deliver_challenge(connection, key.encode())
        connection.send((number, rank))
        channels.append(_Channel(connection, rank))
    return SocketGroup(rank, size, channels)


def _opened(link: socket.socket) -> Connection:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())


def _admit(server: socket.socket, key: str, size: int) -> None:
    """Relay for each channel once all have connected to it, and then listen no more."""
    joined: list[dict[int, Connection]] = [{} for _ in range(_CHANNELS)]
    with server:
        while any(len(each) < size for each in joined):
            connection = _opened(server.accept()[0])
            with contextlib.suppress(AuthenticationError, EOFError, OSError):
                deliver_challenge(connection, key.encode())
                answer_challenge(connection, key.encode())
                number, rank = connection.recv()
                joined[number][rank] = connection
                if len(joined[number]) == size:
                    in_order = [joined[number][n] for n in range(size)]
                    threading.Thread(target=_relay, args=[in_order], daemon=True).start()


def _relay(connections: list[Connection]) -> None:
    """Send every round's values to all. Once a process has gone, say so and end."""
    reply: list[bytes] | str = []
    while isinstance(reply, list):
        message = pickle.dumps(reply := _round(connections))
        # The main process is last, since it may exit as soon as it has its answer.
        for connection in reversed(connections):
            with contextlib.suppress(OSError):
                connection.send_bytes(message)


def _round(connections: list[Connection]) -> list[bytes] | str:
    """Every process's value, or why one will send none."""
    values: dict[Any, bytes] = {}
    while waiting := [each for each in connections if each not in values]:
        ready: list[Any] = wait(waiting)
        for connection in ready:
            value = values[connection] = _received(connection)
            if not isinstance(value, bytes):
                return value or f"Process {connections.index(connection)} has ended."
    return [values[connection] for connection in connections]


def _received(connection: Connection) -> Any:
    try:
        return connection.recv()
    except (EOFError, OSError):
        return None
