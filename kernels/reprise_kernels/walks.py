"""The order in which a recurrent kernel takes a step's rows, on any device.

A walk is a list of visits, each of which advances a state by one row. A sequence's walk goes along its chain, and
then down to each leaf of its draft, starting again from the state that the chain's last row stored. So a row always
meets the state after exactly its ancestors. A replay is a walk too, over the rows that an earlier step kept.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from reprise_kernels.compiling import compiled, inlined
from reprise_kernels.interface import Ints, StateSlots, Step

# A visit's words:
ROW = 0  # of the step, or in a replay of the kept inputs
PARENT = 1  # the visit of the row's parent, or -1 for a walk's first
READ = 2  # the slot to start from, -1 for the empty state, or CONTINUE
WRITE = 3  # the slot for the state after the row, or -1
KEEP = 4  # where to keep the row's inputs, or -1
VISIT_WORDS = 5

CONTINUE = -2  # from the state that the visit before left


class Walks(NamedTuple):
    replays: int  # their walks come first
    sequences: int
    starts: Ints  # [replays + sequences + 1] each walk's range of visits
    visits: Ints  # [N, VISIT_WORDS]


NO_WALKS = Walks(0, 0, np.zeros(1, np.int32), np.zeros((0, VISIT_WORDS), np.int32))


@inlined
def _put(visits: Ints, visit: int, row: int, parent: int, read: int, write: int, keep: int) -> None:
    visits[visit, ROW], visits[visit, PARENT], visits[visit, READ] = row, parent, read
    visits[visit, WRITE], visits[visit, KEEP] = write, keep


@inlined
def _put_chain(visits: Ints, first: int, rows: Ints, read: int, writes: Ints) -> int:
    """Returns the visit after its last."""
    _put(visits, first, rows[0], -1, read, writes[0], -1)
    for i in range(1, len(rows)):
        _put(visits, first + i, rows[i], first + i - 1, CONTINUE, writes[i], -1)
    return first + len(rows)


@compiled
def _plan(slots: StateSlots, starts: Ints, parents: Ints, positions: Ints, outputs: Ints) -> tuple[Ints, Ints]:
    replays, sequences = len(slots.replay_reads), len(slots.reads)
    rows, kept_at, is_leaf = np.empty_like(parents), np.empty_like(parents), np.empty_like(parents)
    for row in range(len(parents)):
        rows[row], kept_at[row], is_leaf[row] = row, -1, True
        if parents[row] >= 0:
            is_leaf[parents[row]] = False
    for output in range(len(outputs)):
        kept_at[outputs[output]] = slots.keep_from + output

    roots, count = np.empty_like(slots.reads), len(slots.replay_outputs)  # a root is a chain's last row
    for sequence in range(sequences):
        root = starts[sequence + 1] - 1
        while root >= starts[sequence] and slots.writes[root] < 0:
            root -= 1
        if root < starts[sequence]:
            raise ValueError("A sequence of the step writes no state slot.")
        roots[sequence] = root
        count += root + 1 - starts[sequence]
        for row in range(root + 1, starts[sequence + 1]):
            if kept_at[row] < 0 or parents[row] < root:
                raise ValueError("A row after its sequence's last state must be an output row that descends from it.")
            count += is_leaf[row] * (positions[row] - positions[root])

    walk_starts, visits = np.empty(replays + sequences + 1, np.int32), np.empty((count, VISIT_WORDS), np.int32)
    visit = walk_starts[0] = 0
    for replay in range(replays):
        first, stop = slots.replay_starts[replay], slots.replay_starts[replay + 1]
        path, writes = slots.replay_outputs[first:stop], slots.replay_writes[first:stop]
        visit = walk_starts[replay + 1] = _put_chain(visits, visit, path, slots.replay_reads[replay], writes)
    for sequence in range(sequences):
        first, root = starts[sequence], roots[sequence]
        visit = _put_chain(visits, visit, rows[first : root + 1], slots.reads[sequence], slots.writes[first:])
        root_visit = visit - 1
        for leaf in range(root + 1, starts[sequence + 1]):
            depth, row = is_leaf[leaf] * (positions[leaf] - positions[root]), leaf
            for at in range(visit + depth - 1, visit - 1, -1):
                parent = root_visit if at == visit else at - 1
                _put(visits, at, row, parent, CONTINUE if parent == at - 1 else slots.writes[root], -1, kept_at[row])
                row = parents[row]
            visit += depth
        walk_starts[replays + sequence + 1] = visit
    return walk_starts, visits


def plan_walks(step: Step) -> Walks:
    slots = step.states
    if not len(slots.reads):
        return NO_WALKS
    if (len(slots.reads), len(slots.writes)) != (len(step.cached), len(step.tokens)):
        raise ValueError("A step's state slots must have a read for each sequence, and a write or -1 for each row.")
    starts, visits = _plan(slots, step.starts, step.parents, step.positions, step.outputs)
    return Walks(len(slots.replay_reads), len(slots.reads), starts, visits)
