"""The few PTX instructions that the matvec needs and Pallas lacks, each beside its meaning in JAX.

`plgpu.mma` and `plgpu.wgmma` give all four warps the same right-hand side, and so need 64 rows of
weights. Here each warp takes other columns of the same 16 rows, so a small matrix fills the card.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_ops.mosaic import filled, is_interpreted, tiled

MAX_VECTORS = 8
FRAGMENT = tiled(warps=(4, 1, 1), lanes=(1, 8, 4), vector=2)  # [4 warps, 16 rows, 8]


@functools.cache
def vectors_layout(count: int) -> Any:
    """[4 warps, count, 16 columns]. The lanes that would hold further vectors repeat these."""
    return tiled(warps=(4, 1, 1), lanes=(1, count, 4), vector=4)


def warp_mma(total: jax.Array, pairs: jax.Array, vectors: jax.Array) -> jax.Array:
    """total[w, r, v] + the sum over c of weights[w, r, c] * vectors[w, v, c].

    `pairs` is int32: each word holds two weights that have the dtype of `vectors`.
    """
    if is_interpreted():
        repeated = jnp.tile(vectors, (1, MAX_VECTORS // vectors.shape[1], 1)).astype(jnp.float32)
        return total + jnp.einsum(
            "wrc,wvc->wrv", pairs.view(vectors.dtype).astype(jnp.float32), repeated
        )

    kind = "bf16" if vectors.dtype == jnp.bfloat16 else "f16"
    operands = "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}"
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"

    @plgpu.inline_mgpu(
        arg_types=(FRAGMENT, FRAGMENT, vectors_layout(vectors.shape[1])),
        return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, FRAGMENT),
    )
    def multiply(_: Any, total: Any, pairs: Any, vectors: Any) -> Any:
        f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
        # A thread has two words of each of two rows. The instruction wants them word by word.
        weights = [_words(pairs, i32)[index] for index in (0, 2, 1, 3)]
        arguments = [*weights, *_words(vectors, i32), *_words(total, f32)]
        constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
        sums = llvm.inline_asm(
            llvm.StructType.get_literal([f32] * 4), arguments, instruction, constraints
        )
        return _like(total, [llvm.extractvalue(f32, sums, [index]) for index in range(4)])

    return multiply(total, pairs, vectors)


def mask_and_set(words: jax.Array, mask: int, bits: int) -> jax.Array:
    """`words & mask | bits` as one instruction. By itself ptxas spends one on each constant."""
    if is_interpreted():
        return words & mask | bits
    return _on_each_word(f"lop3.b32 $0, $1, {mask}, {bits}, 0xEA;", words)


def pick_bytes(first: jax.Array, second: jax.Array | int, selectors: jax.Array | int) -> jax.Array:
    """PTX's `prmt`, for bytes under 128 or selectors under 8. One of the last two is a constant.

    Byte i of the result is that one of the eight bytes of `first` and `second` that is named by
    nibble i of `selectors`. From 8 up that gives zero.
    """
    if is_interpreted():
        nibbles = jnp.expand_dims(selectors, -1) >> 4 * jnp.arange(4) & 15
        choices = [first[..., None], jnp.expand_dims(second, -1)]
        words = jnp.select([nibbles < 4, nibbles < 8], choices)
        return ((words >> 8 * (nibbles & 3) & 255) << 8 * jnp.arange(4)).sum(axis=-1)
    if isinstance(selectors, int):
        return _on_each_word(f"prmt.b32 $0, $1, $2, {selectors};", first, second)
    return _on_each_word(f"prmt.b32 $0, $1, {second}, $2;", first, selectors)


def in_register(word: int, shape: tuple[int, ...]) -> jax.Array:
    """A constant that ptxas cannot see through, so that it stays in a register.

    An instruction holds one constant, and ptxas would move a second into place before each use.
    No lane is both before and after this one, so the masks below add nothing.
    """
    words = filled(shape, word, FRAGMENT, jnp.int32)
    masks = ".reg .b32 lt, gt; mov.b32 lt, %lanemask_lt; mov.b32 gt, %lanemask_gt;"
    instructions = f"{{ {masks} lop3.b32 $0, lt, gt, $1, 0xEA; }}"
    return words if is_interpreted() else _on_each_word(instructions, words)


def only_vector(vectors: jax.Array, index: int) -> jax.Array:
    """Eight vectors, all but one made zero. `jnp.where` would take each pair of values apart."""
    if is_interpreted():
        return jnp.where(jnp.arange(MAX_VECTORS)[:, None] == index, vectors, 0)
    layout = vectors_layout(MAX_VECTORS)

    @plgpu.inline_mgpu(
        arg_types=(layout,),
        return_type=plgpu.ShapeDtypeStruct(vectors.shape, vectors.dtype, layout),
    )
    def select(_: Any, vectors: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        own = arith.andi(mosaic.thread_idx(), mosaic.c(0b11100, i32))  # Four lanes hold a vector.
        is_kept = arith.cmpi(arith.CmpIPredicate.eq, own, mosaic.c(4 * index, i32))
        return _like(
            vectors,
            [arith.select(is_kept, word, mosaic.c(0, i32)) for word in _words(vectors, i32)],
        )

    return select(vectors)


def _on_each_word(instruction: str, *fragments: Any) -> jax.Array:
    """Run PTX that reads $1, $2... and writes $0, on each int32 of the fragments."""

    @plgpu.inline_mgpu(
        arg_types=(FRAGMENT,) * len(fragments),
        return_type=plgpu.ShapeDtypeStruct(fragments[0].shape, fragments[0].dtype, FRAGMENT),
    )
    def apply(_: Any, *fragments: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        constraints = "=r" + ",r" * len(fragments)
        operands = zip(*(_words(fragment, i32) for fragment in fragments), strict=True)
        results = [llvm.inline_asm(i32, words, instruction, constraints) for words in operands]
        return _like(fragments[0], results)

    return apply(*fragments)


def _like(array: Any, words: list[ir.Value]) -> Any:
    """The inverse of `_words`."""
    registers = array.registers.copy()
    for index, pair in enumerate(itertools.batched(words, 2)):
        double = vector.from_elements(ir.VectorType.get((2,), pair[0].type), pair)
        registers.flat[index] = vector.bitcast(registers.flat[index].type, double)
    return mosaic.FragmentedArray(
        _registers=registers, _layout=array.layout, _is_signed=array.is_signed
    )


def _words(array: Any, word: ir.Type) -> list[ir.Value]:
    """A thread's part of `array`, whose registers are all 64 bits wide, as 32-bit values."""
    doubles = [
        vector.bitcast(ir.VectorType.get((2,), word), register) for register in array.registers.flat
    ]
    return [vector.extract(double, [], [half]) for double in doubles for half in (0, 1)]
