import json

import numpy as np
import pytest

from scops.inspection.curves import draw


def metrics(lr):
    line = {"loss": 3.0, "grad_norm": 1.0, "lr": lr, "tokens_per_second": 900.0}
    lines = [line | {"step": step, "tokens": 10 * step} for step in (1, 2, 3)]
    return [
        lines[0] | {"tokens_per_second": 1.0},
        lines[1] | {"loss": None},
        lines[2] | {"valid_loss": 3.5},
    ]


def test_each_panel_has_each_run_with_gaps_where_values_were_not_finite():
    figure = draw({"slow": metrics(1e-5), "_fast": metrics(1e-2)}, by_tokens=True)
    loss, norm, lr, speed = figure.axes
    np.testing.assert_array_equal(loss.lines[0].get_xydata(), [[10, 3], [20, np.nan], [30, 3]])
    assert loss.lines[1].get_xydata().tolist() == [[30, 3.5]]
    assert [line.get_ydata()[0] for line in lr.lines] == [1e-5, 1e-2]
    assert (lr.get_yscale(), norm.get_yscale()) == ("log", "linear")
    assert list(speed.lines[0].get_ydata()) == [900, 900]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["slow", "_fast"]


def test_it_draws_runs_that_are_still_writing_whatever_their_names(scops, tmp_path):
    runs = [tmp_path / "a" / "run", tmp_path / "b" / r"$\x$"]
    for run in runs:
        run.mkdir(parents=True)
        (run / "metrics.jsonl").write_text(
            "".join(f"{json.dumps(line)}\n" for line in metrics(None)) + '{"step": 4'
        )
    outcome = scops("plot", *runs, "--out", tmp_path / "curves.png")
    assert (outcome.status, outcome.out) == (0, f"{tmp_path / 'curves.png'}\n")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("out", "message"), [("curves.png", "is not a run"), ("model.gguf", "must end in")]
)
def test_mistakes_are_named(scops, tmp_path, out, message):
    outcome = scops("plot", tmp_path, "--out", tmp_path / out)
    assert (outcome.status, message in outcome.err, (tmp_path / out).exists()) == (2, True, False)
