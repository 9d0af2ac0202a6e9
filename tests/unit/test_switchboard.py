"""How many waiting requests go to a worker at once."""

import pytest

from shoal.actors.serving.messages import PoolTerms
from shoal.actors.serving.switchboard import Desk, Offering, Switchboard, Ticket
from shoal.bus import Address, Endpoints


@pytest.mark.parametrize(("waited_s", "size"), [(0, 1), (0.1, 1), (0.2, 3), (0.4, 6), (60, 6)])
def test_batches_grow_behind_a_backlog_but_only_so_far(waited_s, size):
    board = Switchboard(PoolTerms())
    board.offer(Offering("net", 1, "key", b"", "classify", "engine", [], 5, 60))
    board.desks["w", 1] = Desk(
        "node", Address("w", "main"), Endpoints("", ""), ("key",), is_confirmed=True
    )
    lane = board.lanes["key"]
    lane.measure(0.04)
    lane.queue = dict.fromkeys(Ticket(b"image", 0, print) for _ in range(40))
    ((_, _, batch),) = board.deal(waited_s)
    assert len(batch) == size and len(lane.queue) == 40 - size
