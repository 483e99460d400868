"""Do the kernels change what is learned? `python -m benchmarks.agreement CORPUS [key=value ...]`

Trains the 124m recipe's model six times side by side, and compares each run's losses with those of float32 on XLA.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

COMMON = "train.steps=300 train.batch_size=8 train.log_every=1 train.valid_every=300 optimizer.warmup_steps=30"
RUNS = {
    "xla float32": "model.kernels=xla train.dtype=float32",
    "xla bfloat16": "model.kernels=xla train.dtype=bfloat16",
    "xla float16": "model.kernels=xla train.dtype=float16",
    "pallas bfloat16": "model.kernels=pallas train.dtype=bfloat16",
    "pallas float16": "model.kernels=pallas train.dtype=float16",
    "xla bfloat16, another seed": "model.kernels=xla train.dtype=bfloat16 seed=1",
}


def main(corpus: str, *overrides: str) -> None:
    share = os.environ | {"XLA_CLIENT_MEM_FRACTION": "0.13"}
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(RUNS))]
        command = [sys.executable, "train.py", "124m", f"data.train={corpus}", *COMMON.split(), *overrides]
        processes = [
            subprocess.Popen([*command, *settings.split(), f"out={folder}"], env=share)
            for settings, folder in zip(RUNS.values(), folders, strict=True)
        ]
        if max(abs(process.wait()) for process in processes):
            sys.exit("a run failed")
        logs = [
            [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()] for folder in folders
        ]

    losses = np.array([[line["loss"] for line in log] for log in logs])
    print(f"{'run':28}{'mean gap':>10}{'largest gap':>13}{'validation':>12}")
    for name, gaps, log in zip(RUNS, abs(losses - losses[0]), logs, strict=True):
        print(f"{name:28}{gaps.mean():10.4f}{gaps.max():13.4f}{log[-1]['valid_loss']:12.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
