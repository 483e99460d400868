"""The few PTX instructions that the kernels need and Pallas lacks, each beside its meaning in JAX.

`plgpu.mma` and `plgpu.wgmma` give all four warps the same right-hand side, and so need 64 rows of
weights. In `warp_mma` each warp takes other columns of 16 rows, so a small matrix fills the card.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_ops.mosaic import Ref, filled, is_interpreted, load, tiled

MAX_VECTORS = 8
WORDS = 4, 16, 8  # warps, rows and words
FRAGMENT = tiled(warps=(4, 1, 1), lanes=(1, 8, 4), vector=2)  # its layout
_OPERAND_ORDER = 0, 2, 1, 3  # A thread has two words of each of two rows. Matmuls go word by word.


@functools.cache
def vectors_layout(count: int, warps: int = 4) -> Any:
    """[warps, count, 16 columns]. Further warps, and lanes for further vectors, repeat these."""
    return tiled(warps=(warps, 1, 1), lanes=(1, count, 4), vector=4)


def warp_mma(total: jax.Array, pairs: jax.Array, vectors: jax.Array) -> jax.Array:
    """total[w, r, v] + the sum over c of weights[w, r, c] * vectors[w, v, c].

    `pairs` is int32: each word holds two weights that have the dtype of `vectors`.
    """
    if is_interpreted():
        copies = len(pairs) // len(vectors), MAX_VECTORS // vectors.shape[1], 1
        repeated = jnp.tile(vectors, copies).astype(jnp.float32)
        return total + jnp.einsum(
            "wrc,wvc->wrv", pairs.view(vectors.dtype).astype(jnp.float32), repeated
        )

    kind = _type(vectors.dtype)
    operands = "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}"
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"

    @plgpu.inline_mgpu(
        arg_types=(FRAGMENT, FRAGMENT, vectors_layout(vectors.shape[1], len(vectors))),
        return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, FRAGMENT),
    )
    def multiply(_: Any, total: Any, pairs: Any, vectors: Any) -> Any:
        f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
        weights = [_words(pairs, i32)[index] for index in _OPERAND_ORDER]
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


def load_as_floats(values: Ref, layout: Any) -> jax.Array:
    """In float32. Each `astype` of bytes would start ptxas, only to ask for its version."""
    loaded = load(values, layout)
    if is_interpreted() or loaded.dtype != jnp.int8:
        return loaded.astype(jnp.float32)

    @plgpu.inline_mgpu(
        arg_types=(layout,),
        return_type=plgpu.ShapeDtypeStruct(loaded.shape, jnp.dtype(jnp.float32), layout),
    )
    def convert(_: Any, integers: Any) -> Any:
        floats = ir.VectorType.get(integers.registers.flat[0].type.shape, ir.F32Type.get())
        registers = integers.registers.copy()
        for index, register in enumerate(registers.flat):
            registers.flat[index] = arith.sitofp(floats, register)
        return mosaic.FragmentedArray(
            _registers=registers, _layout=integers.layout, _is_signed=None
        )

    return convert(loaded)


def add_pairs(left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Each word holds two floats of `dtype`."""
    if is_interpreted():
        return (left.view(dtype) + right.view(dtype)).view(jnp.int32)
    ones = np.ones(2, dtype).view(np.int32)[0]  # Before Hopper, bfloat16 has no plain add.
    added = f"{{ .reg .b32 ones; mov.b32 ones, {ones}; fma.rn.{_type(dtype)}x2 $0, $1, ones, $2; }}"
    return _on_each_word(added, left, right)


def paired(scales: jax.Array, offsets: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Round two words of float32 to `dtype`, into one."""
    if is_interpreted():
        both = jnp.stack([scales, offsets], axis=-1).view(jnp.float32)
        return both.astype(dtype).view(jnp.int32)[..., 0]
    return _on_each_word(f"cvt.rn.{_type(dtype)}x2.f32 $0, $2, $1;", scales, offsets)


def scale_pairs(levels: jax.Array, terms: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Both floats of each word times a scale, plus an offset, rounded once. See `paired`."""
    if is_interpreted():
        pairs, both = (
            words[..., None].view(dtype).astype(jnp.float32) for words in (levels, terms)
        )
        return (pairs * both[..., :1] + both[..., 1:]).astype(dtype).view(jnp.int32)[..., 0]
    apart = ".reg .b16 s, o; .reg .b32 ss, oo; mov.b32 {s, o}, $2;"
    doubled = "mov.b32 ss, {s, s}; mov.b32 oo, {o, o};"
    scaled = f"fma.rn.{_type(dtype)}x2 $0, $1, ss, oo;"
    return _on_each_word(f"{{ {apart} {doubled} {scaled} }}", levels, terms)


def scale_pairs_in_float32(
    levels: jax.Array, scales: jax.Array, offsets: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """`scale_pairs`, with a word of float32 for each term."""
    if is_interpreted():
        scale, offset = (words[..., None].view(jnp.float32) for words in (scales, offsets))
        pairs = levels[..., None].view(dtype).astype(jnp.float32)
        return (pairs * scale + offset).astype(dtype).view(jnp.int32)[..., 0]
    kind = _type(dtype)
    apart = ".reg .b16 l, h; .reg .f32 lo, hi; mov.b32 {l, h}, $1;"
    widened = f"cvt.f32.{kind} lo, l; cvt.f32.{kind} hi, h;"
    scaled = "fma.rn.f32 lo, lo, $2, $3; fma.rn.f32 hi, hi, $2, $3;"
    rounded = f"cvt.rn.{kind}x2.f32 $0, hi, lo;"
    return _on_each_word(f"{{ {apart} {widened} {scaled} {rounded} }}", levels, scales, offsets)


def column(words: jax.Array, index: int) -> jax.Array:
    """One word of each row, in all its places. The four lanes that hold a row pass it round."""
    if is_interpreted():
        return jnp.broadcast_to(words[..., index, None], WORDS)

    @plgpu.inline_mgpu(
        arg_types=(FRAGMENT,),
        return_type=plgpu.ShapeDtypeStruct(WORDS, jnp.dtype(jnp.int32), FRAGMENT),
    )
    def shuffle(_: Any, words: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        instruction = f"shfl.sync.idx.b32 $0, $1, {index // 2}, 0x1C03, -1;"
        own = _words(words, i32)[index % 2 :: 2]
        upper, lower = (llvm.inline_asm(i32, [word], instruction, "=r,r") for word in own)
        return _like(words, [upper, upper, lower, lower])

    return shuffle(words)


def load_interleaved(words: Ref) -> jax.Array:
    """Words 0, 4, 1, 5, 2, 6, 3 and 7 of each row: a thread then has those of `as_operand`."""
    singly = tiled(warps=(4, 1, 1), lanes=(1, 8, 4), vector=1)
    if is_interpreted():
        return load(words, singly).reshape(*WORDS[:2], 2, 4).mT.reshape(WORDS)

    @plgpu.inline_mgpu(
        arg_types=(singly, FRAGMENT),
        return_type=plgpu.ShapeDtypeStruct(WORDS, jnp.dtype(jnp.int32), FRAGMENT),
    )
    def relabel(_: Any, words: Any, model: Any) -> Any:
        return _like(model, [vector.extract(word, [], [0]) for word in words.registers.flat])

    return relabel(load(words, singly), filled(WORDS, 0, FRAGMENT, jnp.int32))


def as_operand(slices: Sequence[jax.Array], dtype: DTypeLike) -> jax.Array:
    """Slices of interleaved pairs, side by side, as the left operand of `wgmma`. No data moves."""
    shape = 64, 16 * len(slices)
    if is_interpreted():
        ordered = [pairs.reshape(64, 4, 2).mT.reshape(64, 8) for pairs in slices]
        return jnp.hstack(ordered).view(dtype)

    @plgpu.inline_mgpu(
        arg_types=(FRAGMENT,) * len(slices),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), plgpu.Layout.WGMMA),
    )
    def relabel(_: Any, *slices: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        pair = ir.Type.parse(f"vector<2x{_type(dtype)}>")
        words = [_words(pairs, i32)[index] for pairs in slices for index in _OPERAND_ORDER]
        registers = np.empty(mosaic.WGMMA_LAYOUT.registers_shape(shape), object)
        for index, word in enumerate(words):
            registers.flat[index] = llvm.bitcast(pair, word)
        return mosaic.FragmentedArray(
            _registers=registers, _layout=mosaic.WGMMA_LAYOUT, _is_signed=None
        )

    return relabel(*slices)


def _type(dtype: DTypeLike) -> str:
    return "bf16" if dtype == jnp.bfloat16 else "f16"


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
