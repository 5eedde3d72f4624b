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
from collections import deque
from collections.abc import Callable, Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any, TypeVar, cast

from treadle.core.distributed import Group, JoinedGroup, Label, pickled, pickled_or_error
from treadle.core.waiting import Watchdog, different_calls
from treadle.errors import UsageError

T = TypeVar("T")

LOOPBACK = ("127.0.0.1", "localhost")
# The loop's and the checkpoint writer's, and then a board for each.
_CHANNELS, _RELAYED = 4, 2
_CONNECT_SECONDS = 120

_Message = tuple[Label, int | None, bytes | None]
"""What a process sends in a round: the label, whom it is for (None is all), and any value."""
_Reply = dict[int, bytes] | UsageError | str
"""The values by sender, the error for labels that differ, or why a process will send no more."""


class SocketGroup(JoinedGroup):
    """Rounds, in each of which every process sends a message and gets those that are for it."""

    def __init__(self, size: int, connection: Connection, watchdog: Watchdog) -> None:
        self.rank, self.size, self.watchdog = watchdog.rank, size, watchdog
        self.twin: SocketGroup | None = None
        self._connection = connection
        self._unread: deque[list[_Reply]] = deque()
        self._gone: str | None = None

    def side_channel(self) -> Group:
        return self.twin or self

    def set_timeout(self, seconds: float) -> None:
        for group in filter(None, (self, self.twin)):
            group.watchdog.timeout = seconds

    def leave(self, cause: str) -> None:
        """Tell the processes that wait for this one, now or later, that they wait in vain."""
        for group in filter(None, (self, self.twin)):
            group.watchdog.stop()
            with contextlib.suppress(OSError):
                group._connection.send(f"Process {self.rank} {cause}.")

    def _gather(self, label: Label, value: T) -> list[T]:
        bodies = self._send(label, None, pickled(value))()
        return [value if n == self.rank else pickle.loads(bodies[n]) for n in range(self.size)]

    def _add_up(self, label: Label, numbers: list[float]) -> list[float]:
        return [sum(column) for column in zip(*self._gather(label, numbers), strict=True)]

    def _post_flags(self, label: Label, flags: int) -> Callable[[], int]:
        receive = self._send(label, None, flags.to_bytes(4) if flags else None)
        return lambda: functools.reduce(operator.or_, map(int.from_bytes, receive().values()), 0)

    def _pass_on(self, label: Label, value: Any, target: int | None, source: int | None) -> Any:
        bodies = self._send(label, target, None if target is None else pickled_or_error(value))()
        return None if source is None else pickle.loads(bodies[source])

    def _broadcast(self, label: Label, value: T) -> T:
        bodies = self._send(label, None, None if self.rank else pickled_or_error(value))()
        return cast(T, pickle.loads(bodies[0]))

    def _send(self, *message: Any) -> Callable[[], dict[int, bytes]]:
        """Begin a round. The function that ends it may be called after later ones, or never."""
        # If the main process has gone, receiving says so.
        with contextlib.suppress(OSError):
            self._connection.send(message)
        self._unread.append([])
        return functools.partial(self._receive, self._unread[-1])

    def _receive(self, slot: list[_Reply]) -> dict[int, bytes]:
        while not slot and self._gone is None:
            timeout = self.watchdog.timeout
            if timeout is not None and not self._connection.poll(timeout):
                raise self.watchdog.timed_out()
            # These bytes come from the run's own processes, which proved that they have its key.
            reply = _received(self._connection)
            if reply is None or isinstance(reply, str):
                self._gone = reply or "Process 0 has ended."
            else:
                self._unread.popleft().append(reply)
        reply = slot[0] if slot else self._gone
        if isinstance(reply, dict):
            return reply
        raise reply if isinstance(reply, UsageError) else self.watchdog.left_alone(str(reply))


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
        channels.append(connection)
    group = SocketGroup(size, channels[0], Watchdog(rank, None))
    group.twin = SocketGroup(size, channels[1], Watchdog(rank, None, side=True))
    for each, board in zip((group, group.twin), channels[_RELAYED:], strict=True):
        each.watchdog.start(functools.partial(_ask_board, board))
    return group


def _ask_board(connection: Connection, text: str, read: bool) -> list[str | None]:
    connection.send((text, read))
    return connection.recv() if read else []


def _opened(link: socket.socket) -> Connection:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())


def _admit(server: socket.socket, key: str, size: int) -> None:
    """Serve each channel once all have connected to it, and then listen no more."""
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
                    serve = _relay if number < _RELAYED else _keep_board
                    threading.Thread(target=serve, args=[in_order], daemon=True).start()


def _keep_board(connections: list[Connection]) -> None:
    texts: dict[Any, str | None] = dict.fromkeys(connections)
    while connections:
        ready: list[Any] = wait(connections)
        for connection in ready:
            if (message := _received(connection)) is None:
                connections.remove(connection)
                continue
            texts[connection], read = message
            if read:
                with contextlib.suppress(OSError):
                    connection.send([*texts.values()])


def _relay(connections: list[Connection]) -> None:
    """Pass on every round's values. Once a process has gone, say so and end."""
    messages: list[_Message] | str = []
    while not isinstance(messages, str):
        messages = _round(connections)
        replies = {None: messages} if isinstance(messages, str) else _replies(messages)
        bodies = {target: pickle.dumps(reply) for target, reply in replies.items()}
        # The main process is last, since it may exit as soon as it has its answer.
        for rank in reversed(range(len(connections))):
            with contextlib.suppress(OSError):
                connections[rank].send_bytes(bodies.get(rank, bodies[None]))


def _replies(messages: list[_Message]) -> Mapping[int | None, _Reply]:
    """By the process that gets it. The others get the one under None."""
    replies: dict[int | None, dict[int, bytes]] = {None: {}}
    for rank, (label, target, body) in enumerate(messages):
        if label != messages[0][0]:
            return {None: different_calls((0, messages[0][0].call), (rank, label.call))}
        if body is not None:
            replies.setdefault(target, {})[rank] = body
    return replies


def _round(connections: list[Connection]) -> list[_Message] | str:
    """Every process's message, or why one will send none."""
    values: dict[Any, _Message] = {}
    while waiting := [each for each in connections if each not in values]:
        ready: list[Any] = wait(waiting)
        for connection in ready:
            value = values[connection] = _received(connection)
            if not isinstance(value, tuple):
                return value or f"Process {connections.index(connection)} has ended."
    return [values[connection] for connection in connections]


def _received(connection: Connection) -> Any:
    try:
        return connection.recv()
    except (EOFError, OSError):
        return None
