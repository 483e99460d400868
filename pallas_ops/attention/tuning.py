"""The choices that were timed rather than reasoned. `python -m benchmarks.retune` times them again."""

from typing import NamedTuple


class Tuning(NamedTuple):
    forward_stages: int  # blocks of keys and values in shared memory
    forward_q_stages: int
    take_turns: bool
    backward_queries: int  # the queries of one backward step
    backward_stages: int
    lag: bool


BY_HEAD_SIZE = {
    64: Tuning(3, 2, True, 128, 2, True),
    128: Tuning(2, 1, True, 64, 2, True),
}
