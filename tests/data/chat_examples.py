"""A dataset of conversations, taken apart again."""

import numpy as np


def conversation(*contents, system=None):
    turns = [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(contents)
    ]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def examples(dataset):
    """Each packed example's ids and target flags."""
    batch = next(dataset.batches(dataset.rows))
    assert not batch.mask[batch.segment_ids < 0].any()
    for tokens, targets, mask, positions, segments in zip(*batch, strict=True):
        for segment in range(segments.max() + 1):
            own = segments == segment
            assert positions[own].tolist() == list(range(own.sum()))
            assert tokens[own][1:].tolist() == targets[own][:-1].tolist()
            yield [int(tokens[own][0]), *targets[own].tolist()], [False, *mask[own].tolist()]


def replies(dataset, tokenizer):
    """For each run of targets, the ids before it and its own text."""
    for ids, flags in examples(dataset):
        for start, end in np.flatnonzero(np.diff([False, *flags, False])).reshape(-1, 2):
            yield ids[:start], tokenizer.decode(ids[start:end])
