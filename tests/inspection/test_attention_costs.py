"""The work of the attention kernels, whose operands are written here as they lower for CUDA."""

import numpy as np
import pytest

from model import ModelConfig
from scops.data import Batch
from scops.inspection.costs import Occupancy, cost_of
from scops.inspection.hlo import Program
from scops.inspection.workloads import keys_in_documents, sights

CONFIG = ModelConfig(512, 256, 2, 4, 2, 64, 256, mixers=("attention", "window"), sliding_window=16)
POOL = "bf16[40,2,64,64]"
PROGRAM = """HloModule jit_f

ENTRY %main () -> f32[] {{
  %q = bf16[1,128,4,64] parameter(0)
  %tiles = bf16[3,8,2,64] parameter(1)
  %token = bf16[4,64] parameter(2)
  %own = bf16[2,64] parameter(3)
  %pool = bf16[40,2,64,64] parameter(4)
  %codes = s32[4096,4,16,8] parameter(5)
  %terms = s8[4096,16,16] parameter(6)
  %call = {call}, custom_call_target="mosaic_gpu_v2", metadata={{op_name="{scope}"}}
}}
"""


def work(call, kernel, layer, keys, rows=1):
    scope = f"layers_{layer}/self_attn/{kernel}/mpmd_map"
    program = Program(PROGRAM.format(call=call, scope=scope))
    occupancy = Occupancy(sights(CONFIG, keys), rows)
    return cost_of(program.instructions["call"], program, occupancy)[2:]


@pytest.mark.parametrize("kernel", ["attention_forward", "attention_halves_output"])
@pytest.mark.parametrize(("layer", "window"), [(0, 128), (1, 16)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_training_counts_the_visible_scores(kernel, layer, window, is_packed):
    places = np.arange(128)
    segments, positions = np.zeros(128, int), places
    batch = Batch(*[places[None]] * 3)
    if is_packed:
        segments, positions = np.where(places < 100, places // 50, -1), places % 50
        batch = batch._replace(positions=positions[None], segment_ids=segments[None])
    behind = places[:, None] - places
    is_own = (segments[:, None] == segments) & (segments >= 0)
    scores = (is_own & (behind >= 0) & (behind < window)).sum()
    call = "bf16[1,128,4,64] custom-call(%q, %q, %q)"
    flops, _ = work(call, kernel, layer, keys_in_documents(batch))
    assert flops == pytest.approx(2 * 2 * 4 * 64 * scores)


@pytest.mark.parametrize(("layer", "keys"), [(0, 500), (1, 16)])
@pytest.mark.parametrize(
    ("call", "rows", "others"),
    [
        ("bf16[3,8,2,64] custom-call(%tiles, %pool, %pool)", 3, 2 * 3 * 8 * 2 * 64),
        (f"(bf16[4,64], {POOL}, {POOL}) custom-call(%token, %own, %own, %pool, %pool)", 1, 12 * 64),
        (f"(bf16[4,64], {POOL}) custom-call(%token, %codes, %terms, %pool)", 1, 8 * 64),
    ],
)
def test_decoding_counts_the_visible_part_of_the_cache(layer, keys, call, rows, others):
    found = work(call, "cache_attention", layer, np.array([500]), rows)
    assert found == (4 * rows * 4 * 64 * keys, 2 * (2 * rows * 2 * 64 * keys + others))
