"""The exchanges between JAX's processes, with a thread for each."""

import json
import socket
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import treadle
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
        groups[0].leave("has ended")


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
