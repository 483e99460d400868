"""A learning-rate sweep and its plot: python examples/lr_sweep.py [KEY=VALUE ...]

Each run resumes, so the same command again trains only what is missing.
"""

import json
import sys

import scops

scops.configure_jax()

runs = []
for lr in (3e-4, 3e-3, 3e-2):
    settings = ["train.steps=200", "train.log_every=5", "train.valid_every=50", *sys.argv[1:]]
    run = scops.train(
        scops.load_config("tiny", [*settings, f"optimizer.lr={lr}", f"out=runs/sweep/lr={lr}"])
    )
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    print(f"lr {lr}: validation loss {last['valid_loss']:.3f}")
    runs.append(run)

print(scops.plot(runs, "runs/sweep/curves.png"))
