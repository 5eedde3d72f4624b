"""The exchanges between JAX's processes, with a thread for each."""

import json
import operator
import re
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import treadle
from treadle.core import waiting
from treadle.jax.sockets import connect


@pytest.fixture
def on_all():
    """Calls a function with each of three groups at once. A stranger knocks before they join."""
    invitation = Future()

    def from_main(own):
        if own:
            with socket.create_connection(tuple(json.loads(own)[:2])) as stranger:
                stranger.sendall(b"\0\0\0\4junk")
            invitation.set_result(own)
        return invitation.result()

    with ThreadPoolExecutor(3) as pool:
        groups = [*pool.map(lambda rank: connect(rank, 3, "127.0.0.1", from_main), range(3))]
        yield lambda fn: [*pool.map(fn, groups)]
        for group in groups:
            group.leave("has ended")


def test_values_of_any_size_arrive_in_order_of_rank(on_all):
    found = on_all(lambda group: group.gather(bytes([group.rank]) * 5_000_000))
    assert [[(len(each), each[-1]) for each in own] for own in found] == [
        [(5_000_000, rank) for rank in range(3)]
    ] * 3


def test_flags_wait_through_other_exchanges_and_unread_ones_are_dropped(on_all):
    def exchange(group):
        group.post_flags(64)
        flags = group.post_flags(1 << group.rank)
        return group.add_up([group.rank, 1]), group.side_channel().gather(group.rank), flags()

    assert on_all(exchange) == [([3, 3], [0, 1, 2], 7)] * 3


def test_those_that_wait_for_a_process_that_has_gone_hear_why(on_all):
    def exchange(group):
        if group.rank == 2:
            return group.leave("failed with KeyError()")
        for _ in range(2):
            with pytest.raises(treadle.StepError, match="Process 2 failed with KeyError"):
                group.gather(None)
        return "told"

    assert on_all(exchange) == ["told", "told", None]


def test_values_are_joined_in_order_of_rank_and_an_error_in_that_reaches_all(on_all):
    def exchange(group):
        with pytest.raises(ZeroDivisionError):
            group.reduce(group.rank - 2, operator.truediv)
        for rank in (0, 1):
            with pytest.raises(treadle.UsageError, match="cannot be sent"):
                group.reduce([threading.Lock()] if group.rank == rank else [], operator.add)
        return group.reduce([group.rank], operator.add)

    assert on_all(exchange) == [[0, 1, 2]] * 3


def test_processes_in_different_calls_get_an_error_and_can_go_on(on_all):
    def exchange(group):
        message = "Process 0 is in fit, and process 2 is in evaluate"
        call = waiting.calling("evaluate" if group.rank == 2 else "fit")
        with pytest.raises(treadle.UsageError, match=message), call:
            group.gather(None)
        return group.gather(group.rank)

    assert on_all(exchange) == [[0, 1, 2]] * 3


def test_a_timeout_ends_a_wait_and_names_the_missing(on_all):
    def exchange(group):
        if group.rank:
            return None
        group.set_timeout(0.05)
        with pytest.raises(treadle.StepError) as caught, waiting.calling("checkpoint"):
            group.gather(None)
        return str(caught.value)

    message = on_all(exchange)[0]
    assert message.startswith("Process 0 gave up waiting in checkpoint (test_sockets.py:")
    assert re.search("Missing: process 1.*; process 2", message)
