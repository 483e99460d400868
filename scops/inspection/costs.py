"""What one instruction of a compiled program is, and the least work that it must do.

FLOPs are those of matrix products. Bytes are each input read once and each output written once.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from model.config import AttentionConfig, ExpertsConfig
from scops.inspection.hlo import Instruction, Program, Shape

_PARTS = r"self_attn|linear_attn|mlp|experts|router|per_layer_\w+|\w+_layernorm\w*|\w+_input_norm"
_IN_LAYER = re.compile(rf"\b(layers_\d+)\b(?:.*?\b({_PARTS})\b)?")
# Outside the layers, an instruction's place is the first of these that its scope matches.
_PLACES = {
    "optimizer": r"/optimizer/",
    "sampling": r"/sampling/",
    "balance": r"[/(]balance[/)]",
    "embedding": r"embed_tokens\.lookup|per_layer|layer_embeddings",
    "final norm": r"/norm/",
    "head": r"Transformer\.logits|^[^/]*(lm_head|embed_tokens)",
    "rotation": r"Transformer\.(hidden|extend)",
    "head and loss": r"Transformer\.(loss|log_probs)",
}
# `jax.checkpoint` names its recomputation. That of an MLP's piece is a `jvp` in the backward pass.
_RECOMPUTED = re.compile(r"rematted_computation|transpose\(.*/body/jvp\(mlp")
# A fusion is named after the first of these that it holds.
_KINDS = {
    "dot": "matmul",
    "scatter": "scatter",
    "gather": "gather",
    "reduce": "reduce",
    "reduce-window": "reduce",
    "dynamic-update-slice": "update",
}
_ATTENTION_PRODUCTS = {
    "attention_forward": 2,
    "attention_backward": 5,
    "attention_dk_dv": 4,  # This and the next are the backward pass for heads of 256.
    "attention_dq": 3,
    "attention_halves_output": 2,  # These four are for heads of 512.
    "attention_halves_dv": 2,
    "attention_halves_dq": 3,
    "attention_halves_dk": 3,
}
_COLLECTIVE = re.compile(r"all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute")
_MOVES = {"parameter", "bitcast", "tuple", "copy", "transpose", "slice", "concatenate", "reshape"}
_READ_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITE_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # and which of their operands is the part


class Choices(NamedTuple):
    """What the tokens of one call ask of a layer's experts."""

    experts: int
    pairs: int  # of a token and one of its experts
    reached: float  # the share of the experts that some token chose

    @classmethod
    def even(cls, config: ExpertsConfig | None, tokens: int) -> "Choices | None":
        """As expected of a router that favours no expert. For one token it is exact."""
        if config is None:
            return None
        reached = 1 - (1 - config.active / config.count) ** tokens
        return cls(config.count, tokens * config.active, reached)


class Sight(NamedTuple):
    """What the queries of one layer see."""

    config: AttentionConfig
    keys: float  # for each query, on average


class Occupancy(NamedTuple):
    """What shapes do not tell: the kernels skip hidden scores, empty slots and idle experts."""

    sights: Mapping[str, Sight] = {}  # by layer
    rows: int = 1  # that are decoded at once
    choices: Choices | None = None


class Cost(NamedTuple):
    layer: str
    op: str
    flops: float
    nbytes: float


def cost_of(instruction: Instruction, program: Program, occupancy: Occupancy) -> Cost:
    if call := program.custom_call(instruction):
        kind = kernel_name(call)
        layer, op = _label(call.scope, kind)
        return Cost(layer, op, *_call_work(call, kind, layer, program, occupancy))
    if instruction.opcode == "copy-start":  # to or from the host. Its outputs name both ends.
        return Cost("offloading", "offloading: copy", 0, instruction.outputs[0].nbytes)

    body = program.body(instruction)
    dots = [inner for inner in body if inner.opcode == "dot"]
    scopes = [inner.scope for inner in [*dots, instruction, *reversed(body)] if "/" in inner.scope]
    scope = scopes[0] if scopes else _scope_of_inputs(instruction, program)
    flops = sum(_matmul_flops(dot, program) for dot in dots)
    return Cost(*_label(scope, _kind(body)), flops, _traffic(instruction, program))


def _kind(body: list[Instruction]) -> str:
    opcodes = {inner.opcode for inner in body}
    plain = "copy" if opcodes <= _MOVES else "elementwise"
    if any(map(_COLLECTIVE.match, opcodes)):
        plain = "collective"
    return next((kind for opcode, kind in _KINDS.items() if opcode in opcodes), plain)


def _scope_of_inputs(instruction: Instruction, program: Program) -> str:
    """XLA drops the scope of some instructions that it rewrites. A weight's path says the most."""
    scopes = [program.source(name).scope for name in instruction.operands]
    return max(
        scopes, key=lambda scope: ("'params" in scope, "layers_" in scope, bool(scope)), default=""
    )


def _label(scope: str, kind: str) -> tuple[str, str]:
    """The layer, and the op's name within it."""
    if in_layer := _IN_LAYER.search(scope):
        layer, part = in_layer.groups("layer")
        part = "norm" if "norm" in part else part
    else:
        places = (place for place, pattern in _PLACES.items() if re.search(pattern, scope))
        layer = part = next(places, "other")
    if _RECOMPUTED.search(scope):
        kind += ", recomputed"
    elif "transpose(" in scope and "backward" not in kind:
        kind += ", backward"
    return layer, f"{part}: {kind}"


def kernel_name(call: Instruction) -> str:
    target = call.attribute(r'custom_call_target="([^"]*)"')
    if "fmha" in target:
        return "attention_backward" if "Backward" in target else "attention_forward"
    if "mosaic" in target and "/" in call.scope:
        return call.scope.split("/")[-2]
    if "triton" in target and "matvec" in call.scope:
        return "quantized_matvec"
    if "triton" in target and "self_attn" in call.scope:
        return "cache_attention"
    return "matmul" if "cublas" in target else target


def _call_work(
    call: Instruction, kind: str, layer: str, program: Program, occupancy: Occupancy
) -> tuple[float, float]:
    inputs = program.inputs(call)
    nbytes = _total([*inputs, *call.outputs])
    sight = occupancy.sights.get(layer)
    match kind:
        case "matmul":  # Its other output is cuBLAS's workspace.
            return _matmul_flops(call, program), nbytes - _total(call.outputs[1:])
        case _ if products := _ATTENTION_PRODUCTS.get(kind):  # Queries are [batch, length, ...].
            keys = sight.keys if sight else inputs[0].dims[1] / 2
            return 2 * products * inputs[0].size * keys, nbytes
        case "cache_attention" if sight:
            return _cache_work([*inputs, *call.outputs], sight, occupancy.rows)
        case "grouped_matmul" | "grouped_packed_matmul" if choices := occupancy.choices:
            return _grouped_work(call, inputs, choices)
        case "quantized_matvec" if "chosen_matvec" in call.scope and (choices := occupancy.choices):
            unread = _total(inputs[1:]) * (1 - choices.reached)
            return 2 * choices.pairs * _packed_size(inputs) / choices.experts, nbytes - unread
        case "quantized_matvec":
            return 2 * _packed_size(inputs) * call.outputs[0].dims[0], nbytes
        case "logit_powers":
            return 2 * inputs[0].size * inputs[1].dims[0], nbytes
        case "logit_powers_again":  # It seldom has anything to do.
            return 0, 0
        case "fused_matmul" | "gated_matmul" | "gated_matmul_backward":
            return _fused_flops(kind, inputs, call.outputs[0]), nbytes
        case "quantized_matmul":  # Its output is [splits, tokens, rows].
            return 2 * inputs[0].size * call.outputs[0].dims[2], nbytes
    return 0, nbytes


def _cache_work(arrays: list[Shape], sight: Sight, rows: int) -> tuple[float, float]:
    """Of the visible keys and values alone. A kernel that writes the pools also returns them.

    Only arrays of heads count. A matrix that it prefetches counts for the matvec that reads it.
    """
    heads = [shape for shape in arrays if shape.dims[-1:] == (sight.config.head_dim,)]
    pool = max(heads, key=lambda shape: shape.size)
    others = _total([shape for shape in heads if shape != pool])
    per_head = rows * sight.keys * sight.config.head_dim
    read = 2 * sight.config.kv_heads * per_head * pool.bits / 8
    return 4 * sight.config.heads * per_head, read + others


def _grouped_work(call: Instruction, inputs: list[Shape], choices: Choices) -> tuple[float, float]:
    """Of the pairs' rows, without their padding, and of the experts that they reach."""
    if "weight_gradient" in call.scope:  # It writes every expert's, if only zeros.
        left, right = inputs[:2]
        stack = float(call.outputs[0].nbytes)
    else:
        left, right = inputs[0], call.outputs[0]
        stack = choices.reached * _total([shape for shape in inputs[1:] if len(shape.dims) > 2])
    rows = choices.pairs * (left.dims[-1] + right.dims[-1]) * left.bits / 8
    return 2 * choices.pairs * left.dims[-1] * right.dims[-1], rows + stack


def _fused_flops(kind: str, inputs: list[Shape], result: Shape) -> float:
    """The operands' sizes give the depth of all the terms together."""
    rows, columns = result.dims
    columns *= 2 if kind == "gated_matmul" else 1
    operands = inputs[:-2] if kind == "gated_matmul_backward" else inputs  # less gate and up
    return 2 * rows * columns * sum(shape.size for shape in operands) / (rows + columns)


def _packed_size(inputs: list[Shape]) -> int:
    """The count of packed weights, whose codes are words [tiles, bits, ...]."""
    codes = [shape for shape in inputs if shape.dtype == "s32" and len(shape.dims) == 4]
    return sum(32 * shape.size // shape.dims[1] for shape in codes)


def _matmul_flops(matmul: Instruction, program: Program) -> int:
    axes = re.findall(r"\d+", matmul.attribute(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)'))
    left = program.inputs(matmul)[0]
    return 2 * matmul.outputs[0].size * math.prod(left.dims[int(axis)] for axis in axes)


def _traffic(instruction: Instruction, program: Program) -> int:
    """An array that is only sliced, or only updated in place, counts for the part touched."""
    body = program.fused(instruction) or [instruction]
    sources = [inner.name for inner in body if inner.opcode == "parameter"] or instruction.operands
    users = defaultdict(list)
    for inner in body:
        for position, operand in enumerate(inner.operands):
            users[operand].append((inner, position))

    def read(name: str) -> int:
        whole = _total(program.instructions[name].outputs)
        parts = 0
        for user, position in users[name]:
            if user.opcode == "bitcast":
                parts += read(user.name)
            elif position == 0 and user.opcode in _READ_A_PART:
                parts += _total(user.outputs)
            elif position > 0 or user.opcode not in _WRITE_A_PART:
                return whole
        return min(whole, parts)

    updates = [inner for inner in body if inner.opcode in _WRITE_A_PART]
    written = [
        program.inputs(update)[_WRITE_A_PART[update.opcode]] for update in updates
    ] or instruction.outputs
    return sum(map(read, sources)) + _total(written)


def _total(shapes: list[Shape] | tuple[Shape, ...]) -> int:
    return sum(shape.nbytes for shape in shapes)
