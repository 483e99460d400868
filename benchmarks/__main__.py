"""Measure Scops beside its peers and an H100's limits. docs/benchmarks.md has the method."""

import argparse
import fnmatch
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a suite, a row or a glob of rows (default: all)"
    )
    parser.add_argument(
        "--list", action="store_true", help="print the rows' names, and run nothing"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="save the figures, again as each one comes"
    )
    parser.add_argument(
        "--recorded", action="store_true", help="run no peers: show their recorded figures"
    )
    parser.add_argument(
        "--alone", action="store_true", help="let each job prepare on an idle card, too"
    )
    parser.add_argument(
        "--smoke", action="store_true", help="tiny shapes on the CPU, to check the code"
    )
    options = parser.parse_args()
    if options.smoke:  # The shapes are chosen on import, here and in every job.
        os.environ.update(SCOPS_BENCHMARKS_SMOKE="1", JAX_PLATFORMS="cpu")
    from benchmarks import results, runner
    from benchmarks.rows import ROWS

    wanted: set[str | None] = set()
    for name in options.names or ["*"]:
        found = [row for row in ROWS if fnmatch.fnmatch(f"{row.name}/", f"{name.rstrip('/')}/*")]
        if not found:
            parser.error(f"no row is named {name}; --list shows them all")
        wanted |= {row.name for row in found} | {row.baseline for row in found}
    rows = [row for row in ROWS if row.name in wanted]
    if options.list:
        print(*(row.name for row in rows), sep="\n")
        return 0
    if not options.smoke and not shutil.which("nvidia-smi"):
        parser.error("this needs an NVIDIA GPU; --smoke checks the code without one")

    jobs: dict[runner.Job, list[str]] = {}
    labels: dict[tuple[runner.Job, str], str] = {}
    for row in rows:
        for who, job in ({"ours": row.job} | ({} if options.recorded else dict(row.peers))).items():
            if job:
                jobs.setdefault(job, []).append(row.name)
                labels[job, row.name] = f"{row.name} ({row.unit}), {who}"
    figures: results.Figures = {}

    def save() -> None:
        if options.json:
            saved = {"smoke": options.smoke, "rows": results.summarize(rows, figures)}
            options.json.write_text(json.dumps(saved, indent=1) + "\n")

    def record(job: runner.Job, name: str, figure: float | str) -> None:
        figures[job, name] = figure
        shown = f"FAILED: {figure[:400]}" if isinstance(figure, str) else results.rounded(figure)
        print(f"[{time.monotonic() - start:3.0f} s] {labels[job, name]}: {shown}", flush=True)
        save()

    try:
        save()
    except OSError as error:
        parser.error(f"cannot write {options.json}: {error.strerror}")
    start, scratch = time.monotonic(), Path(tempfile.mkdtemp(prefix="scops-benchmarks-"))
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        runner.run(jobs, scratch, record, alone=options.alone)
    except KeyboardInterrupt:
        print("Stopped early.", file=sys.stderr)
    print("", *results.tables(results.summarize(rows, figures)), sep="\n")
    if options.smoke:
        print("These are tiny shapes on a CPU: the figures mean nothing.")
    if any(isinstance(figures.get(key, ""), str) for key in labels):
        print(f"Some figures are missing. The jobs' logs are in {scratch}.", file=sys.stderr)
        return 1
    shutil.rmtree(scratch)
    return 0


if __name__ == "__main__":
    sys.exit(main())
