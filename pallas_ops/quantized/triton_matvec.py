"""Up to eight vectors times a quantized matrix in Triton, for NVIDIA cards that cannot run the Mosaic kernel.

A program takes one strip of 16 rows, and each of its warps one tile at a time. Every block is shaped
[vectors, tiles, rows, pairs of columns], so a thread reads 16 bytes at once and shares nothing until the last sum.
The weights are expanded in registers, to the very float32 values that GGML gives.

Importing this module imports Triton, which only the CUDA extras install.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_ops.quantized.kinds import KINDS
from pallas_ops.quantized.weight import STRIP, QuantizedWeight, window


@triton.jit
def _plane(words, first: tl.constexpr, width: tl.constexpr, index: tl.constexpr):
    """Slice `index` of the plane that starts at array `first`, in the low bits of both halves of each word."""
    word = tl.load(words + (first + index * width // 16) * 128)
    return word >> index * width % 16 & ((1 << width) - 1) * 0x10001


@triton.jit
def _term(coarse, fine, tile, row, term: tl.constexpr, index: tl.constexpr, terms, group, is_k_quant):
    """The scale (term 0) or the offset (term 1) of slice `index`, in float32."""
    at: tl.constexpr = (term * 256 + index * 16) // group
    if is_k_quant:
        signed_byte = tl.load(fine + (tile * 4 + at // 4) * 16 + row) << 24 - 8 * (at % 4) >> 24
        value = tl.load(coarse + (tile * terms + term) * 16 + row).to(tl.float32) * signed_byte.to(tl.float32)
    else:
        value = tl.load(coarse + (tile * terms * 8 + at) * 16 + row).to(tl.float32)
    return value


@triton.jit
def _centered(code, zero: tl.constexpr):
    """`code - zero` in float32. The mantissa of 2 ** 23 counts in ones, which spares a slow conversion."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero)


@triton.jit
def _widened(half, dtype: tl.constexpr):
    """The 16-bit float in the low half of each word, in float32."""
    return half.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def quantized_matvec(
    x,
    codes,
    coarse,
    fine,
    out,
    vectors: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    tiles: tl.constexpr,
    span: tl.constexpr,
    warps: tl.constexpr,
    bits: tl.constexpr,
    zero: tl.constexpr,
    terms: tl.constexpr,
    group: tl.constexpr,
    is_k_quant: tl.constexpr,
    offset_sign: tl.constexpr,
):
    dtype: tl.constexpr = x.dtype.element_ty
    strip = tl.program_id(0)
    vector = tl.arange(0, vectors)[:, None, None, None]
    warp = tl.arange(0, warps)[None, :, None, None]
    row = tl.arange(0, 16)[None, None, :, None]
    pair = tl.arange(0, 8)[None, None, None, :]
    first_slice = strip * (columns // 16)
    # Every row reads x for itself, from the cache, which keeps x in the layout of the codes.
    x_words = tl.broadcast_to(x.to(tl.pointer_type(tl.int32)) + vector * (columns // 2) + pair, vectors, warps, 16, 8)

    total = tl.zeros((vectors, warps, 16, 8), tl.float32)
    for step in range(0, span, warps):
        tile = first_slice // 16 + step + warp
        own_slice = tile * 16 - first_slice
        tile = tl.minimum(tile, tiles - 1)
        words = codes + (tile * bits * 16 + row) * 8 + pair
        for index in tl.static_range(16):
            code = _plane(words, 0, 4, index)
            if bits > 4:
                code |= _plane(words, 4, bits - 4, index) << 4
            scale = _term(coarse, fine, tile, row, 0, index, terms, group, is_k_quant)
            even, odd = scale * _centered(code & 0xFFFF, zero), scale * _centered(code >> 16, zero)
            if terms == 2:
                offset = offset_sign * _term(coarse, fine, tile, row, 1, index, terms, group, is_k_quant)
                even, odd = even + offset, odd + offset
            # A tile may reach into the neighbouring strips. Zeros in x cancel those.
            at = own_slice + index
            inputs = tl.load(x_words + at * 8, mask=(at >= 0) & (at < columns // 16), other=0)
            total += even * _widened(inputs, dtype)
            total += odd * _widened(inputs >> 16, dtype)

    out_row = strip * 16 + tl.arange(0, 16)[None, :]
    sums = tl.sum(tl.sum(total, 3), 1)
    tl.store(out + tl.arange(0, vectors)[:, None] * rows + out_row, sums.to(dtype), mask=out_row < rows)


def _multiply(x: jax.Array, weight: QuantizedWeight) -> jax.Array:
    import jax_triton  # It refuses to load without a CUDA build of JAX.

    (rows, columns), (codes, coarse, fine), kind = weight.shape, weight.tiles, KINDS[weight.kind]
    strips, span = triton.cdiv(rows, STRIP), window(columns)
    warps = min(triton.next_power_of_2(span), 4 if strips > 600 else 8)  # Few strips need more warps to fill a card.
    return jax_triton.triton_call(
        x,
        codes,
        coarse,
        codes if fine is None else fine,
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
        span=span,
        warps=warps,
        bits=kind.bits,
        zero=kind.zero,
        terms=kind.terms,
        group=kind.group,
        is_k_quant=kind.is_k_quant,
        offset_sign=kind.offset_sign,
    )


@jax.jit
def matvec(x: jax.Array, weights: tuple[QuantizedWeight, ...]) -> list[jax.Array]:
    """x [vectors, columns] times the transpose of each weight."""
    padded = jnp.pad(x, ((0, triton.next_power_of_2(len(x)) - len(x)), (0, 0)))
    return [_multiply(padded, weight)[: len(x)] for weight in weights]
