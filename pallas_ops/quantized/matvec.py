"""Up to eight vectors times several quantized matrices, in one kernel.

A block takes one strip of 16 rows of one matrix. Its one or two warpgroups take turns along the
strip, four tiles a step, which they fetch ahead into shared memory. Each warp multiplies one of
the tiles (`products.py`), and the warps' sums meet at the end. That takes about two instructions a
weight, so memory bounds the speed, or for a small matrix the launch. While it waits for
its tiles, a warp can make its part of one vector from a formula (`formulas.py`).

Adapters' thin matrices may ride along, in the first blocks (`riders.py`).

Only the fetching needs Hopper. On other cards, and for a small matrix, each warp loads its tile
straight into registers, and more warpgroups hide the wait.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.formulas import Formula, Interleaved, Normed
from pallas_ops.mosaic import (
    Index,
    Pipeline,
    Ref,
    direct_loop,
    is_interpreted,
    kernel,
    load,
    meet,
    not_hoisted,
    store,
    tiled,
    when,
)
from pallas_ops.quantized.kinds import KINDS
from pallas_ops.quantized.products import SUMS, Totals, Vector, add_products, load_operands
from pallas_ops.quantized.riders import Ride, blocks_of, by_steps, scratch
from pallas_ops.quantized.tiles import (
    SLICE,
    STEP_TILES,
    STRIP,
    TILE_COLUMNS,
    TILE_SLICES,
    Tiles,
    strip_span,
)
from pallas_ops.quantized.weight import QuantizedWeight

STAGES = 2
MANY_STRIPS = 600  # Fewer than this do not fill the card unless each has two warpgroups.
MANY_STRIPS_OF_SEVERAL = 264  # Several vectors take more registers, so fewer blocks fit.
MOST_FUSED_STRIPS = 2560
MOST_DIRECT_WEIGHTS = 17_000_000  # For fewer, setting up the copies takes longer than they save.

type Loop = Callable[..., Totals]  # over a strip's steps, as `Pipeline.loop` is


class Plan(NamedTuple):
    """How a block works through its strip."""

    span: int  # the tiles that it reads
    margin: int  # the tiles of zeros that come before x
    warpgroups: int
    is_direct: bool  # It loads its tiles straight into registers.

    @classmethod
    def of(cls, columns: int, strips: int, is_direct: bool = False, vectors: int = 1) -> "Plan":
        span = strip_span(columns)
        is_crowded = vectors > 1 and not is_direct
        many = MANY_STRIPS_OF_SEVERAL if is_crowded else MANY_STRIPS
        warpgroups = 2 if span > STEP_TILES and strips <= many else 1
        if is_direct and warpgroups > 1 and span >= 4 * STEP_TILES:
            warpgroups = 4
        return cls(span, span - pl.cdiv(columns, TILE_COLUMNS), warpgroups, is_direct)

    @property
    def steps(self) -> int:
        """Of all the warpgroups together."""
        return pl.cdiv(self.span, STEP_TILES)


def takes_formula(formula: Vector | Interleaved, weights: Sequence[QuantizedWeight]) -> bool:
    """Every block computes it again, which pays while they are few and nothing needs padding.

    In float16 a norm's input might overflow before it is divided.
    """
    strips = sum(weight.shape[0] for weight in weights) // STRIP
    columns = weights[0].shape[1]
    is_whole = strip_span(columns) * TILE_COLUMNS == columns
    if isinstance(formula, Interleaved):
        return is_whole and len(formula.slices) * SLICE == columns
    arrays = jax.tree.leaves(formula.x if isinstance(formula, Normed) else formula)
    return is_whole and strips <= MOST_FUSED_STRIPS and all(x.dtype == jnp.bfloat16 for x in arrays)


@functools.partial(jax.jit, static_argnames=("dtype", "is_portable"))
def matvec(
    x: jax.Array,
    weights: tuple[QuantizedWeight, ...],
    dtype: DTypeLike,
    is_portable: bool = False,
    formula: Vector | Interleaved | None = None,
    riders: tuple[jax.Array, ...] = (),
) -> list[jax.Array]:
    """x [vectors, columns] times the transpose of each weight, and then of each rider.

    A formula stands in for x. Riders take one vector only.
    """
    vectors, columns = x.shape
    padded = pl.next_power_of_2(vectors)
    strips = [pl.cdiv(weight.shape[0], STRIP) for weight in weights]
    is_small = vectors == 1 and sum(strips) * STRIP * columns <= MOST_DIRECT_WEIGHTS
    plan = Plan.of(columns, sum(strips), is_portable or is_small, vectors)

    def body(multiplied: Any, riding: Any, outs: Any, rides: Any, dots: Ref, **smem: Ref) -> None:
        (xs, weights), (vector, riders) = multiplied, riding
        strip = lax.axis_index("strips")  # They are numbered through all riders and matrices.
        for rider, out in zip(riders, rides, strict=True):
            ride = Ride(vector, rider, out, strip, dots, smem["summed"])
            when((strip >= 0) & (strip < blocks_of(rider)))(ride.run)
            strip -= blocks_of(rider)
        for x, weight, out, own in zip(xs, weights, outs, strips, strict=True):
            sums = out.at[:, pl.ds(strip * STRIP, STRIP)]
            run = functools.partial(_one_strip, plan, x, weight, sums, strip, **smem)
            when((strip >= 0) & (strip < own))(run)
            strip -= own

    def aligned(array: jax.Array) -> jax.Array:
        return _aligned(jnp.pad(array.reshape(x.shape), ((0, padded - vectors), (0, 0))), plan)

    if isinstance(formula, Interleaved):
        inputs = formula.slices.reshape(1, -1, TILE_SLICES, padded, SLICE)
    else:
        inputs = jax.tree.map(aligned, formula or x)
    by_group = [jax.tree.map(functools.partial(_by_group, weight=one), inputs) for one in weights]
    like = tuple(jax.ShapeDtypeStruct((vectors, own * STRIP), dtype) for own in strips)
    matrices = weights if plan.is_direct else tuple(map(_in_lines, weights))
    blocks = sum(strips) + sum(map(blocks_of, riders))
    likes = like, [jax.ShapeDtypeStruct((len(rider),), dtype) for rider in riders]
    launch = _launch(body, plan, likes, blocks, dots=scratch(plan.warpgroups) if riders else None)
    outs, rides = launch((by_group, matrices), _for_riding(formula or x, riders))
    products = [out[:, : weight.shape[0]] for out, weight in zip(outs, weights, strict=True)]
    return products + [ride[None] for ride in rides]


def _for_riding(x: Vector, riders: Sequence[jax.Array]) -> tuple[Vector | None, list[jax.Array]]:
    vector = jax.tree.map(lambda array: by_steps(array.reshape(1, -1)), x) if riders else None
    return vector, [by_steps(rider) for rider in riders]


@jax.jit
def chosen_matvec(x: jax.Array, weight: QuantizedWeight, chosen: jax.Array) -> jax.Array:
    """Each row of x times the transpose of the matrix that it has chosen from a stack."""
    _, rows, columns = weight.shape
    strips = rows // STRIP
    plan = Plan.of(columns, len(x) * strips)

    def body(x: Ref, matrix: QuantizedWeight, chosen: Ref, out: Ref, **smem: Ref) -> None:
        block = lax.axis_index("strips")
        row, strip = lax.div(block, strips), lax.rem(block, strips)
        sums = out.at[pl.ds(row, 1), pl.ds(strip * STRIP, STRIP)]
        _one_strip(plan, x.at[row], matrix, sums, chosen[row] * strips + strip, **smem)

    vectors = jax.vmap(lambda row: _by_group(_aligned(row[None], plan), weight))(x)
    like = jax.ShapeDtypeStruct((len(x), rows), x.dtype)
    return _launch(body, plan, like, len(x) * strips)(vectors, _in_lines(weight.matrix), chosen)


def _launch(
    body: Callable[..., None], plan: Plan, like: Any, strips: int, **smem: Any
) -> Callable[..., Any]:
    return kernel(
        body,
        name="quantized_matvec",
        out_type=like,
        grid=(strips,),
        grid_names=("strips",),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
        scratch_types={
            "partial": plgpu.SMEM((plan.warpgroups * STEP_TILES, *SUMS[1:]), jnp.float32),
            "summed": plgpu.Barrier(num_arrivals=plan.warpgroups),
            **smem,
        },
    )


def _one_strip(
    plan: Plan,
    x: Vector,
    weight: QuantizedWeight,
    out: Ref,
    strip: jax.Array,
    partial: Ref,
    summed: Ref,
) -> None:
    """Each warp leaves its sums in `partial`. Once all have, the first warpgroup adds them up."""
    me = lax.axis_index("warpgroup")
    multiply = functools.partial(_multiply, plan, x, weight, strip)
    sums = multiply(direct_loop) if plan.is_direct else _fetching_ahead(multiply, plan, weight)
    partial[pl.ds(me * STEP_TILES, STEP_TILES)] = sums
    meet(summed)
    when(me == 0)(lambda: _add_up(partial, out, x, weight.shape[1]))


def _fetching_ahead(
    multiply: Callable[[Loop], jax.Array], plan: Plan, weight: QuantizedWeight
) -> jax.Array:
    slots = plan.warpgroups * min(STAGES, pl.cdiv(plan.steps, plan.warpgroups))
    buffers = jax.tree.map(
        lambda part: plgpu.SMEM((slots, STEP_TILES, *part.shape[1:]), part.dtype), weight.tiles
    )
    # Scoped, so that matrices of different types share the same shared memory.
    return pl.run_scoped(
        lambda pipeline: multiply(pipeline.loop),
        Pipeline.allocate(buffers, plan.warpgroups),
        collective_axes="warpgroup",
    )


def _multiply(
    plan: Plan, x: Vector, weight: QuantizedWeight, strip: jax.Array, loop: Loop
) -> jax.Array:
    """This warpgroup's share of the strip times the vectors, as [warps, rows, vectors]."""
    me = lax.axis_index("warpgroup")
    first_slice = strip * (weight.shape[1] // SLICE)
    own_tile = lax.div(first_slice, TILE_SLICES)
    first_tile = jnp.minimum(own_tile, weight.tiles.codes.shape[0] - plan.span)
    # The copy of x that starts at the same place in a tile as this strip.
    like = jax.tree.leaves(x)[0]
    copy = lax.div(lax.rem(first_slice, TILE_SLICES), TILE_SLICES // like.shape[0])

    last = plan.span - STEP_TILES
    is_ragged = plan.span % STEP_TILES > 0

    def start_of(step: Index) -> jax.Array:
        return (step * plan.warpgroups + me) * STEP_TILES

    def tiles_of(step: Index, first: Index) -> pl.Slice:
        """A short last step starts early, on tiles that are still in the L2 cache."""
        start = jnp.minimum(start_of(step), last) if is_ragged else start_of(step)
        return pl.ds(first + start, STEP_TILES)

    def sources(step: Index) -> Tiles:
        return jax.tree.map(lambda part: part.at[tiles_of(step, first_tile)], weight.tiles)

    def add_step(step: jax.Array, wait: Callable[[], Tiles], totals: Totals) -> Totals:
        # The vectors come straight from global memory, while the tiles are still on their way.
        columns = tiles_of(step, plan.margin + first_tile - own_tile)
        own = jax.tree.map(lambda array: array.at[copy, columns], x)
        operands, squares = load_operands(own, totals.squares)
        tiles = wait()
        if tiles.terms.shape[1] != STRIP:  # See _in_lines.
            tiles = tiles._replace(terms=tiles.terms.reshape(STEP_TILES, STRIP, -1))
        products = add_products(totals.products, tiles, KINDS[weight.kind], operands, like.dtype)
        added = Totals(products, squares)
        return added.unless(start_of(step) - last, totals) if is_ragged else added

    steps: Index = plan.steps // plan.warpgroups
    if plan.steps % plan.warpgroups:
        steps += jnp.where(me < plan.steps % plan.warpgroups, 1, 0)
    if isinstance(x, Formula | Normed) and plan.steps <= 2 * plan.warpgroups:
        # So short a loop would be unrolled, in registers that cost a resident block.
        steps = not_hoisted(jnp.int32(steps))
    return loop(steps, sources, add_step, Totals.zeros(x)).by_vector(like.shape[-2])


def _add_up(partial: Ref, out: Ref, x: Vector, columns: int) -> None:
    """Sum [warps, rows, 8] over the warps, into [vectors, rows], a power of two at a time."""
    done = 0
    for count in (count for count in (8, 4, 2, 1) if out.shape[0] & count):
        _add_up_some(partial, out.at[done : done + count], done, x, columns)
        done += count


def _add_up_some(partial: Ref, out: Ref, first: int, x: Vector, columns: int) -> None:
    vectors = out.shape[0]
    layout = tiled(warps=(max(vectors // 2, 1), 1), lanes=(min(vectors, 2), STRIP), vector=1)

    def total(first: int) -> jax.Array:
        sums = (partial.at[warp, :, first : first + vectors].T for warp in range(partial.shape[0]))
        return functools.reduce(jnp.add, (load(own, layout) for own in sums))

    scale = lax.rsqrt(total(1) * (1 / columns) + x.eps) if isinstance(x, Normed) else 1
    store(out, (total(first) * scale).astype(out.dtype))


def _in_lines(weight: QuantizedWeight) -> QuantizedWeight:
    """The same memory, with the terms in lines of 16 bytes: the copy engine takes no shorter."""
    terms = weight.tiles.terms
    if terms.shape[2] * terms.dtype.itemsize >= 16 or is_interpreted():
        return weight  # The interpreter copies anything, and cannot reshape a view of memory.
    lines = terms.reshape(len(terms), -1, 16)
    return dataclasses.replace(weight, tiles=weight.tiles._replace(terms=lines))


def _by_group(x: jax.Array, weight: QuantizedWeight) -> jax.Array:
    """With the slices of a tile as [groups, slices in a group]."""
    return x.reshape(*x.shape[:2], -1, KINDS[weight.kind].group // SLICE, *x.shape[3:])


def _aligned(x: jax.Array, plan: Plan) -> jax.Array:
    """x as [starts, tiles, slices, vectors, 16], once for each start that a strip has in a tile.

    A block reads whole tiles, which may reach into the neighbouring strips. Zeros on both sides of
    x cancel those. At the usual widths there is one start, and there are no zeros.
    """
    vectors, columns = x.shape
    length = (plan.margin + plan.span) * TILE_COLUMNS
    first = plan.margin * TILE_COLUMNS
    starts = range(first, first + TILE_COLUMNS, math.gcd(columns, TILE_COLUMNS))
    shifted = jnp.stack([jnp.pad(x, ((0, 0), (at, length - at - columns))) for at in starts])
    return shifted.reshape(len(starts), vectors, -1, TILE_SLICES, SLICE).transpose(0, 2, 3, 1, 4)
