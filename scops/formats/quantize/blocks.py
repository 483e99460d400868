"""GGML's block types. Each function turns a chunk of weights into uint8 [blocks, its bytes]."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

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

# By how many codes a group's range may be made wider (its ends then clip) or narrower than the codes' range.
STRETCHES = np.linspace(-1.5, 1.0, 16)
FEW_STRETCHES = np.array([0, -1, -0.5, 0.5])
NUDGES = (0, -1, 1)


def _q8_0(chunk: Chunk) -> jax.Array:
    groups = Groups.of(
        chunk.weights, 32, -127, 127
    )  # llama.cpp's dot products negate codes, so -128 is out.
    scale = to_float16(jnp.abs(groups.weights).max(axis=0) / 127)
    return _join(
        scale,
        _codes(groups, Line(scale.astype(jnp.float32), jnp.zeros(())), chunk).astype(jnp.int8),
    )


def _one_group(chunk: Chunk, bits: int, with_offset: bool) -> jax.Array:
    """Q4_0, Q4_1, Q5_0 and Q5_1: 32 weights share a float16 scale, and in the `_1` types an offset."""
    lowest = 0 if with_offset else -(2 ** (bits - 1))
    groups = Groups.of(chunk.weights, 32, lowest, lowest + 2**bits - 1)
    fit = partial(fit_scale_and_offset, offset_may_be_positive=True) if with_offset else fit_scale
    scale, offset = map(to_float16, fit(groups, FEW_STRETCHES))
    codes = (
        _codes(groups, Line(scale.astype(jnp.float32), offset.astype(jnp.float32)), chunk) - lowest
    )
    header = [scale, offset] if with_offset else [scale]
    fifth_bits = [_pack(codes >> 4, 1, 1)] if bits == 5 else []
    return _join(*header, *fifth_bits, _pack(codes, 4, 16))


def _eight_groups(chunk: Chunk, bits: int) -> jax.Array:
    """Q4_K and Q5_K: each group of 32 has a scale and a negative offset, as 6-bit multiples of two float16 units."""
    groups = Groups.of(chunk.weights, 32, 0, 2**bits - 1)
    ideal = fit_scale_and_offset(groups, STRETCHES, offset_may_be_positive=False)
    scale_unit = to_float16(ideal.scale.reshape(-1, 8).max(axis=1) / 63)
    offset_unit = to_float16(-ideal.offset.reshape(-1, 8).min(axis=1) / 63)
    units = Line(
        jnp.repeat(scale_unit, 8).astype(jnp.float32),
        -jnp.repeat(offset_unit, 8).astype(jnp.float32),
    )
    multiples, line = _round_line(
        groups, ideal, units, 0, 63, [(s, o) for s in NUDGES for o in NUDGES]
    )

    scales, offsets = (part.reshape(-1, 2, 4).astype(jnp.int32) for part in multiples)
    # The first four of each keep a byte, whose two spare bits take the top of one of the last four.
    twelve_bytes = [part[:, 0] | part[:, 1] >> 4 << 6 for part in (scales, offsets)]
    twelve_bytes.append(scales[:, 1] & 15 | (offsets[:, 1] & 15) << 4)
    codes = _codes(groups, line, chunk)
    fifth_bits = [_pack(codes >> 4, 1, 32)] if bits == 5 else []
    return _join(
        scale_unit,
        offset_unit,
        jnp.hstack(twelve_bytes).astype(jnp.uint8),
        *fifth_bits,
        _pack(codes, 4, 32),
    )


def _q6_k(chunk: Chunk) -> jax.Array:
    """Each of sixteen groups of 16 has a scale, as a signed 8-bit multiple of one float16 unit."""
    groups = Groups.of(chunk.weights, 16, -32, 31)
    ideal = fit_scale(groups, STRETCHES)
    low, high = ideal.scale.reshape(-1, 16).min(axis=1), ideal.scale.reshape(-1, 16).max(axis=1)
    unit = to_float16(jnp.where(high > -low, high, low) / -128)
    units = Line(jnp.repeat(unit, 16).astype(jnp.float32), ideal.offset)
    multiples, line = _round_line(groups, ideal, units, -128, 127, [(s, 0) for s in NUDGES])
    codes = _codes(groups, line, chunk) + 32
    return _join(
        _pack(codes, 4, 64),
        _pack(codes >> 4, 2, 32),
        multiples.scale.astype(jnp.int8).reshape(-1, 16),
        unit,
    )


def _round_line(
    groups: Groups,
    ideal: Line,
    units: Line,
    lowest: int,
    highest: int,
    nudges: list[tuple[int, int]],
) -> tuple[Line, Line]:
    """The best multiples of `units` around the ideal line (the nearest often are not), and the line that they make."""

    def line_of(multiples: Line) -> Line:
        return Line(multiples.scale * units.scale, multiples.offset * units.offset)

    def attempt(nudge: jax.Array) -> tuple[Line, jax.Array]:
        nearest = (
            jnp.round(value * inverse(unit)) for value, unit in zip(ideal, units, strict=True)
        )
        multiples = Line(
            *(
                jnp.clip(value + by, lowest, highest)
                for value, by in zip(nearest, nudge, strict=True)
            )
        )
        return multiples, groups.error(line_of(multiples))

    multiples = best_of(attempt, np.array(nudges))
    return multiples, line_of(multiples)


def _codes(groups: Groups, line: Line, chunk: Chunk) -> jax.Array:
    """Behind a barrier, so that a code's high and low bits cannot come from two roundings that differ."""
    dither = 0 if chunk.change is None else dither_for(groups, line, chunk.change, chunk.key)
    return jax.lax.optimization_barrier(
        groups.codes(line, dither).T.reshape(chunk.weights.shape).astype(jnp.int32)
    )


def _pack(codes: jax.Array, bits: int, stride: int) -> jax.Array:
    """The low `bits` of each code. Those that share a byte lie `stride` apart, the first in its lowest bits."""
    fields = (codes & 2**bits - 1).reshape(len(codes), -1, 8 // bits, stride)
    return (fields << np.arange(0, 8, bits)[:, None]).sum(axis=2).astype(jnp.uint8)


def _join(*parts: jax.Array) -> jax.Array:
    return jnp.hstack(
        [jax.lax.bitcast_convert_type(part, jnp.uint8).reshape(len(part), -1) for part in parts]
    )


ENCODERS: dict[str, Callable[[Chunk], jax.Array]] = {
    "Q4_0": partial(_one_group, bits=4, with_offset=False),
    "Q4_1": partial(_one_group, bits=4, with_offset=True),
    "Q5_0": partial(_one_group, bits=5, with_offset=False),
    "Q5_1": partial(_one_group, bits=5, with_offset=True),
    "Q8_0": _q8_0,
    "Q4_K": partial(_eight_groups, bits=4),
    "Q5_K": partial(_eight_groups, bits=5),
    "Q6_K": _q6_k,
}
