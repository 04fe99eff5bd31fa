"""Where a model that can't rewind keeps its checkpoints."""

from collections.abc import Sequence

from strata_cli.engine.kv.prefix import NOT_WORTH_KEEPING, Prefix
from strata_cli.engine.types.request import Landmark

MOST_CHECKPOINTS = 24
MOST_OFFLOADED_CHECKPOINTS = 8
SEEN_TO_DIVERGE = 3.0  # the weight of a landmark at which two prompts have been seen to differ
LEAST_SPACING = 512  # tokens between checkpoints that no landmark asks for


def choose_positions(landmarks: Sequence[Landmark], start: int, spacing: int) -> list[int]:
    """Where the steps that read a prompt from `start` must end. Each costs a smaller batch."""
    positions = [start]
    for landmark in sorted(landmarks):
        if landmark.position - positions[-1] >= (NOT_WORTH_KEEPING if landmark.weight else spacing):
            positions.append(landmark.position)
    return positions[1:]


def is_due(prefix: Prefix, start: int) -> bool:
    """Whether to take a periodic checkpoint after a step that began at `start`.

    Only a step that crosses a multiple of the spacing does, so a checkpoint that is evicted at once isn't taken again.
    """
    length = len(prefix.tokens)
    crossed = length // LEAST_SPACING > start // LEAST_SPACING
    return crossed and length - prefix.last_checkpoint(length) >= LEAST_SPACING // 2


def weakest_checkpoint(prefix: Prefix) -> tuple[float, int]:
    """The tokens that would likely be read again without the checkpoint that matters least, and its length.

    A checkpoint serves the prompts that leave between it and the next, which would otherwise fall back to the one
    before. Besides the known branches a prompt may leave anywhere, since agents rewind and clear old tool results.
    """
    length = len(prefix.tokens)
    ends = [0, *sorted(prefix.checkpoints), max(length, prefix.settled) + 1]

    def loss(index: int) -> float:
        before, here, after = ends[index - 1 : index + 2]
        known = sum(weight for branch, weight in prefix.branches.items() if here <= branch < after)
        return (known + (after - here) / ends[-1]) * (here - before)

    return min((loss(index), ends[index]) for index in range(1, len(ends) - 1))


def thin(prefix: Prefix, most: int, most_bytes: float = float("inf")) -> None:
    while prefix.checkpoints and (len(prefix.checkpoints) > most or prefix.checkpoint_bytes > most_bytes):
        del prefix.checkpoints[weakest_checkpoint(prefix)[1]]
