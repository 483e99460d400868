"""Up to eight vectors times a quantized matrix in Triton, for NVIDIA cards other than Hopper.

A program takes one strip of 16 rows, and each of its warps one tile at a time. Every block is
shaped [tiles * rows, pairs of columns], so a thread reads 16 bytes at once and shares nothing until
the last sum. The weights are expanded in registers, to the very float32 values that GGML gives.

Importing this module imports Triton, which only the CUDA extras install.
"""

import jax
import triton
import triton.language as tl

from pallas_ops.quantized.kinds import KINDS
from pallas_ops.quantized.tiles import STRIP, window
from pallas_ops.quantized.weight import QuantizedWeight


@triton.jit
def _load(pointers, count: tl.constexpr, stride: tl.constexpr):
    blocks = ()
    for index in tl.static_range(count):
        blocks += (tl.load(pointers + index * stride),)
    return blocks


@triton.jit
def _plane(words, first: tl.constexpr, width: tl.constexpr, index: tl.constexpr):
    """Slice `index` of the plane at array `first`, in the low bits of both halves of each word."""
    return words[first + index * width // 16] >> index * width % 16 & ((1 << width) - 1) * 0x10001


@triton.jit
def _term(
    words,
    factors,
    term: tl.constexpr,
    index: tl.constexpr,
    group: tl.constexpr,
    is_k_quant: tl.constexpr,
):
    """The scale (term 0) or the offset (term 1) of slice `index`, in float32."""
    at: tl.constexpr = (term * 256 + index * 16) // group
    if is_k_quant:
        multiple = words[at // 4] << 24 - 8 * (at % 4) >> 24
        value = factors[term].to(tl.float32) * multiple.to(tl.float32)
    else:
        value = _halves(words[at // 2], tl.float16)[at % 2]
    return value


@triton.jit
def _halves(words, dtype: tl.constexpr):
    """The two 16-bit floats in each word, in float32."""
    if dtype == tl.bfloat16:
        low = (words << 16).to(tl.float32, bitcast=True)
        high = (words & -0x10000).to(tl.float32, bitcast=True)
    else:
        low = words.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        high = (words >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def quantized_matvec(
    x,
    codes,
    terms,
    factors,
    out,
    vectors: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    tiles: tl.constexpr,
    span: tl.constexpr,
    warps: tl.constexpr,
    bits: tl.constexpr,
    zero: tl.constexpr,
    term_count: tl.constexpr,
    group: tl.constexpr,
    is_k_quant: tl.constexpr,
    offset_sign: tl.constexpr,
):
    dtype: tl.constexpr = x.dtype.element_ty
    row_words: tl.constexpr = 4 if is_k_quant else 4 * term_count
    strip = tl.program_id(0)
    line, pair = tl.arange(0, warps * 16)[:, None], tl.arange(0, 8)[None, :]
    row, first_slice = line % 16, strip * (columns // 16)
    x_words = x.to(tl.pointer_type(tl.int32)) + pair

    # A tuple, because an axis of vectors would make Triton move the weights between threads.
    totals = (tl.zeros((warps * 16, 8), tl.float32),) * vectors
    for step in range(0, span, warps):
        tile = first_slice // 16 + step + line // 16
        own_slice = tile * 16 - first_slice
        tile = tl.minimum(tile, tiles - 1)
        words = _load(codes + (tile * bits * 16 + row) * 8 + pair, bits, 128)
        term_words = _load(
            terms.to(tl.pointer_type(tl.int32)) + (tile * 16 + row) * row_words, row_words, 1
        )
        own_factors = (
            _load(factors + tile * term_count * 16 + row, term_count, 16)
            if is_k_quant
            else term_words
        )
        # Without this the assembler puts each load off until it is needed, and they wait in turn.
        tl.debug_barrier()
        for index in tl.static_range(16):
            code = _plane(words, 0, 4, index)
            if bits > 4:
                code |= _plane(words, 4, bits - 4, index) << 4
            # The mantissa of a float16 1024 counts in ones, which spares a slow conversion.
            even, odd = _halves(code | 0x64006400, tl.float16)
            scale = _term(term_words, own_factors, 0, index, group, is_k_quant)
            even, odd = scale * (even - (1024 + zero)), scale * (odd - (1024 + zero))
            if term_count == 2:
                offset = offset_sign * _term(term_words, own_factors, 1, index, group, is_k_quant)
                even, odd = even + offset, odd + offset

            at = own_slice + index
            # A tile may reach into the neighbouring strips.
            is_own = (at >= 0) & (at < columns // 16)
            updated = ()
            for vector in tl.static_range(vectors):
                x_even, x_odd = _halves(
                    tl.load(x_words + vector * (columns // 2) + at * 8, is_own, other=0), dtype
                )
                updated += (tl.fma(odd, x_odd, tl.fma(even, x_even, totals[vector])),)
            totals = updated

    out_row = strip * 16 + tl.arange(0, 16)
    for vector in tl.static_range(vectors):
        sums = tl.sum(tl.sum(totals[vector], 1).reshape(warps, 16), 0)
        tl.store(out + vector * rows + out_row, sums.to(dtype), out_row < rows)


def _multiply(x: jax.Array, weight: QuantizedWeight) -> jax.Array:
    import jax_triton  # It refuses to load without a CUDA build of JAX.

    rows, columns = weight.shape
    codes, terms, factors = weight.tiles
    kind = KINDS[weight.kind]
    strips = triton.cdiv(rows, STRIP)
    # Few strips need more warps to fill a card.
    warps = min(triton.next_power_of_2(window(columns)), 4 if strips > 600 else 8)
    return jax_triton.triton_call(
        x,
        codes,
        terms,
        terms if factors is None else factors,  # Any array will do where it goes unread.
        kernel=quantized_matvec,
        name="quantized_matvec",
        out_shape=jax.ShapeDtypeStruct((len(x), rows), x.dtype),
        grid=(strips,),
        num_warps=warps,
        num_stages=1,
        vectors=len(x),
        rows=rows,
        columns=columns,
        tiles=len(codes),
        span=window(columns),
        warps=warps,
        bits=kind.bits,
        zero=kind.zero,
        term_count=kind.terms,
        group=kind.group,
        is_k_quant=kind.is_k_quant,
        offset_sign=kind.offset_sign,
    )


@jax.jit
def matvec(x: jax.Array, weights: tuple[QuantizedWeight, ...]) -> list[jax.Array]:
    """x [vectors, columns] times the transpose of each weight."""
    return [_multiply(x, weight) for weight in weights]
