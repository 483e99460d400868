"""The `scops` command, on a model whose attention has a learned gate on each head.

    python examples/gated_attention.py train tiny out=runs/gated
    python examples/gated_attention.py infer runs/gated --prompt "The for statement"
    python examples/gated_attention.py export runs/gated gated

Only the model changes. Training, checkpoints, loading and export find the new weight in it.
"""

import jax

from model.config import AttentionConfig
from model.layers import Linear
from model.mixers import MODULES
from model.mixers.attention import Attention
from scops.cli import main


class GatedAttention(Attention):
    def setup(self):
        super().setup()
        self.head_gate = Linear(self.spec, self.spec.config.width, self.config.heads)

    def output(self, x, heads):
        gate = jax.nn.sigmoid(self.head_gate(x))  # [batch, length, heads]
        return super().output(x, heads * gate[..., None])


if __name__ == "__main__":
    MODULES[AttentionConfig] = GatedAttention
    main()
