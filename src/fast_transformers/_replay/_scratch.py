"""Where the tensors between a recording's calls lie."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

ALIGNMENT = 64
_Memory = TypeVar("_Memory")
_Size = TypeVar("_Size", bound=Hashable)


def share_slots(uses: Sequence[Mapping[_Memory, _Size]]) -> tuple[dict[_Memory, int], list[_Size]]:
    """Each memory's slot, and each slot's size. `uses` has the sizes of each call's memories.

    A slot is used again after its last call, so that it stays in the nearest cache.
    """
    last_use = {memory: index for index, used in enumerate(uses) for memory in used}
    slots: dict[_Memory, int] = {}
    sizes: list[_Size] = []
    free: dict[_Size, list[int]] = {}
    for index, used in enumerate(uses):
        for memory, size in used.items():
            if memory not in slots and free.get(size):
                slots[memory] = free[size].pop()
            elif memory not in slots:
                slots[memory] = len(sizes)
                sizes.append(size)
        for memory, size in used.items():
            if last_use[memory] == index:
                free.setdefault(size, []).append(slots[memory])
    return slots, sizes


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
