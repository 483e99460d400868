"""Choose the codes and scales of GGML's blocks. Each type's `Kind` packs them into bytes."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops.quantized.kinds import Blocks, Kind
from scops.formats.quantize.search import (
    Chunk,
    Groups,
    Line,
    best_of,
    dither_for,
    fit_scale,
    fit_scale_and_offset,
    inverse,
    to_float16,
)

# By how many codes a group's range may be made wider (its ends then clip) or narrower than theirs.
STRETCHES = np.linspace(-1.5, 1.0, 16)
FEW_STRETCHES = np.array([0, -1, -0.5, 0.5])
NUDGES = (0, -1, 1)


def _q8_0(chunk: Chunk, kind: Kind) -> Blocks:
    # llama.cpp's dot products negate codes, so -128 is out.
    groups = _groups(chunk, kind)._replace(lowest=-127)
    scale = to_float16(jnp.abs(groups.weights).max(axis=0) / 127)
    line = Line(scale.astype(jnp.float32), jnp.zeros(()))
    return Blocks(_codes(groups, line, chunk, kind), scale[:, None], None)


def _one_group(chunk: Chunk, kind: Kind) -> Blocks:
    """32 weights share a float16 scale, and in the `_1` types an offset."""
    groups = _groups(chunk, kind)
    fit_both = partial(fit_scale_and_offset, offset_may_be_positive=True)
    ideal = (fit_both if kind.terms == 2 else fit_scale)(groups, FEW_STRETCHES)
    rounded = [to_float16(term) for term in ideal]
    line = Line(*(term.astype(jnp.float32) for term in rounded))
    return Blocks(_codes(groups, line, chunk, kind), jnp.stack(rounded[: kind.terms], 1), None)


def _eight_groups(chunk: Chunk, kind: Kind) -> Blocks:
    """Each group has a scale and a negative offset, as 6-bit multiples of two float16 units."""
    groups = _groups(chunk, kind)
    ideal = fit_scale_and_offset(groups, STRETCHES, offset_may_be_positive=False)
    scale_unit = to_float16(ideal.scale.reshape(-1, 8).max(axis=1) / 63)
    offset_unit = to_float16(-ideal.offset.reshape(-1, 8).min(axis=1) / 63)
    units = Line(
        jnp.repeat(scale_unit, 8).astype(jnp.float32),
        -jnp.repeat(offset_unit, 8).astype(jnp.float32),
    )
    multiples, line = _round_line(groups, ideal, units, 0, 63, itertools.product(NUDGES, NUDGES))
    coarse = jnp.stack([scale_unit, offset_unit], axis=1)
    fine = jnp.hstack([term.reshape(-1, 8) for term in multiples]).astype(jnp.int8)
    return Blocks(_codes(groups, line, chunk, kind), coarse, fine)


def _sixteen_groups(chunk: Chunk, kind: Kind) -> Blocks:
    """Each group has a scale, as a signed 8-bit multiple of one float16 unit."""
    groups = _groups(chunk, kind)
    ideal = fit_scale(groups, STRETCHES)
    low = ideal.scale.reshape(-1, 16).min(axis=1)
    high = ideal.scale.reshape(-1, 16).max(axis=1)
    unit = to_float16(jnp.where(high > -low, high, low) / -128)
    units = Line(jnp.repeat(unit, 16).astype(jnp.float32), ideal.offset)
    multiples, line = _round_line(groups, ideal, units, -128, 127, itertools.product(NUDGES, [0]))
    fine = multiples.scale.astype(jnp.int8).reshape(-1, 16)
    return Blocks(_codes(groups, line, chunk, kind), unit[:, None], fine)


def _groups(chunk: Chunk, kind: Kind) -> Groups:
    return Groups.of(chunk.weights, kind.group, -kind.zero, 2**kind.bits - 1 - kind.zero)


def _round_line(
    groups: Groups,
    ideal: Line,
    units: Line,
    lowest: int,
    highest: int,
    nudges: Iterable[tuple[int, int]],
) -> tuple[Line, Line]:
    """The best multiples of `units` near the ideal line, often not the nearest, and their line."""

    def line_of(multiples: Line) -> Line:
        return Line(multiples.scale * units.scale, multiples.offset * units.offset)

    def multiple(value: jax.Array, unit: jax.Array, nudge: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(value * inverse(unit)) + nudge, lowest, highest)

    def attempt(nudge: jax.Array) -> tuple[Line, jax.Array]:
        multiples = Line(*map(multiple, ideal, units, nudge))
        return multiples, groups.error(line_of(multiples))

    multiples = best_of(attempt, np.array(list(nudges)))
    return multiples, line_of(multiples)


def _codes(groups: Groups, line: Line, chunk: Chunk, kind: Kind) -> jax.Array:
    dither = 0 if chunk.change is None else dither_for(groups, line, chunk.change, chunk.key)
    codes = groups.codes(line, dither).T.reshape(chunk.weights.shape) + kind.zero
    # Without the barrier a code's high and low bits could come from two roundings that differ.
    return jax.lax.optimization_barrier(codes.astype(jnp.uint8))


ENCODERS: dict[str, Callable[[Chunk, Kind], Blocks]] = {
    "Q4_0": _one_group,
    "Q4_1": _one_group,
    "Q5_0": _one_group,
    "Q5_1": _one_group,
    "Q8_0": _q8_0,
    "Q4_K": _eight_groups,
    "Q5_K": _eight_groups,
    "Q6_K": _sixteen_groups,
}
