"""Where envs are built, stepped and reset: in a worker, or in the trainer with `workers=0`."""

from shmvec._blocks.batched import Batched, BatchedBlock, Rows
from shmvec._blocks.block import Block
from shmvec._blocks.plain import PlainBlock
from shmvec._blocks.roster import Home
from shmvec._memory.messages import BlockSpec

__all__ = ["Batched", "Block", "Home", "Rows", "block_class"]


def block_class(spec: BlockSpec) -> type[Block]:
    return BatchedBlock if spec.batched else PlainBlock
