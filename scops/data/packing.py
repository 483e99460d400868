"""Fit whole examples into rows of one length."""

from bisect import bisect_left, insort

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """The examples of each row: every one goes to the fullest row that has room for it.

    Those longer than an eighth of a row go first, longest first, since they leave the holes. The
    rest follow in a fixed shuffle: sorted, they would give each row examples of one length.
    """
    shuffled = np.random.RandomState(0).permutation(len(lengths))
    priority = np.where(lengths > capacity // 8, lengths, 0)[shuffled]
    order = shuffled[np.argsort(-priority, kind="stable")]

    rows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}  # the rows that have just this much room left
    rooms: list[int] = []  # its keys, sorted
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect_left(rooms, length)) == len(rooms):
            room, row = capacity, list[int]()
            rows.append(row)
        else:
            room = rooms[at]
            row = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        row.append(example)
        if (left := room - length) not in with_room:
            insort(rooms, left)
        with_room.setdefault(left, []).append(row)
    return sorted(sorted(row) for row in rows)
