"""Serving one request, in a worker and with `workers=0` alike."""

from __future__ import annotations

from collections.abc import Callable

from shmvec._wire.channel import WITH_EXTRAS
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Order
from shmvec._wire.messages import BlockSpec, Build
from shmvec._wire.ring import Ring
from shmvec._worker import building
from shmvec._worker.batched import BatchedBlock
from shmvec._worker.block import Block, Host
from shmvec._worker.env import State
from shmvec._worker.orders import Start
from shmvec._worker.plain import PlainBlock


def new_block(spec: BlockSpec, indices: range, host: Host) -> Block:
    return (BatchedBlock if spec.batched else PlainBlock)(spec, indices, host)


def serve(
    block: Block,
    order: Order,
    builds: dict[int, Build],
    ring: Ring | None,
    flags: int,
    after_building: Callable[[], object] = bool,
) -> None:
    """Build the envs in `builds`, attach the ring if one is given, and run the order."""
    if builds:
        only_if_packable = isinstance(order, Start) and order.only_if_packable
        building.build(block, builds, only_if_packable=only_if_packable)
        after_building()
    if ring is not None:
        block.attach(ring)
    if block.reply.faults:
        return
    if block.spec.has_spares:
        _run_beside_spares(block, order)
    else:
        order.run(block)
    if order.phase not in (Phase.START, Phase.STEP):  # The block checks its steps itself.
        block.check_sharing(order.phase)
    if flags & WITH_EXTRAS and not block.reply.faults:
        block.store_extras()


def _run_beside_spares(block: Block, order: Order) -> None:
    """Run an order, and ask for a spare if the episode has ended.

    In a job of many steps, such as a rollout, no spare can take over, so the env resets itself.
    """
    block.resets_at_once = block.spec.same_step and order.is_collective
    order.run(block)
    has_stepped = order.phase is Phase.STEP or order.is_collective
    if has_stepped and block.chosen(None)[0].state is State.RESET_DUE:
        block.reply.wants_spare.add(True)
