import io
import json
import multiprocessing
import sys
from dataclasses import replace

import pytest
import torch

from fast_transformers import attention
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.backends import triton
from fast_transformers.cli import _bench, main
from fast_transformers.cli._plot import check_destination, draw
from fast_transformers.cli._sweep import Result, sweep
from fast_transformers.cli._workload import SDPA, Workload

SMALL = Workload(
    batch=2, heads=1, width=8, dtype="float32", device="cpu", backend="native",
    causal=False, train=False, local_context=8, clusters=4, topk=4,
)  # fmt: skip
TYPES = [
    name
    for name in AttentionRegistry.keys
    if AttentionRegistry[name][0].__name__ in attention.__all__ and name != "conditional-full"
]
RESULTS = [
    Result(SDPA, 512, 0.008, 2**20),
    Result(SDPA, 4096, skipped="[red]\x1b"),
    Result("linear", 512, 0.002, None),
    Result("linear", 4096, 0.016, 2**23),
]


@pytest.fixture
def measurements(monkeypatch):
    """Puts RESULTS in place of measuring, and lists what was asked for."""
    asked = []
    monkeypatch.setattr(_bench, "_measure_all", lambda *request: asked.append(request) or RESULTS)
    return asked


@pytest.fixture
def children():
    """Lists the processes that a test has started. Other tests keep workers for the whole run."""
    earlier = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - earlier


def test_a_real_run(children, command, tmp_path):
    plot = tmp_path / "plot.png"
    shape = "--batch 64 --heads 16 --width 64 --dtype bfloat16"
    lengths = f"--lengths {2**31 - 1} 64 {2**30} 64"
    output = command(*f"bench --types linear {shape} {lengths} --json --plot".split(), plot)
    report = json.loads(output)
    assert report["dtype"] == "bfloat16" and report["backend"].startswith("native (")
    assert [(r["attention"], r["length"], r["skipped"]) for r in report["results"]] == [
        (name, length, None if length == 64 else "out of memory")
        for name in (SDPA, "linear")
        for length in (64, 2**30, 2**31 - 1)
    ]
    for row in report["results"][::3]:
        assert row["seconds"] > 0
        if sys.platform == "linux":
            assert 7 < row["peak_bytes"] / 2**20 < 64  # The output takes 8.
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert not children()


def test_a_measurement_of_hours_is_stopped(children):
    results = sweep(replace(SMALL, width=1), SDPA, [2**22, 2**23], time_limit=0.1)
    assert [r.skipped for r in results] == ["over 0.1 s"] * 2
    assert not children()


def test_the_command_outlives_a_killed_worker(children):
    results = sweep(replace(SMALL, width=1), SDPA, [8, 2**22], time_limit=600)
    assert next(results).seconds > 0
    (worker,) = children()
    worker.kill()
    assert [r.skipped for r in results] == ["its process ended with status -9"]


def test_a_forced_back_end_never_falls_back():
    (result,) = sweep(replace(SMALL, dtype="float64"), "linear", [8], time_limit=600)
    assert "native back end cannot run" in result.skipped


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_sdpa_does_the_same_work_as_full_attention(causal, train):
    workload = replace(SMALL, causal=causal, train=train)  # With one head the layouts coincide.
    ours, theirs = workload.prepare("full", 20)(), workload.prepare(SDPA, 20)()
    assert len(ours) == (4 if train else 1)
    assert ours[0].requires_grad == train
    torch.testing.assert_close(ours, tuple(x.transpose(1, 2) for x in theirs))


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("name", TYPES)
def test_every_type_trains_at_an_odd_length(name):
    causal = AttentionRegistry[name][0].always_causal
    workload = replace(SMALL, heads=3, dtype="bfloat16", causal=causal, train=True)
    output, query_gradient, *_ = workload.prepare(name, 37)()
    assert output.shape == query_gradient.shape == (2, 37, 3, 8)
    assert output.dtype == torch.bfloat16 and query_gradient.abs().sum() > 0


@pytest.mark.parametrize(("flags", "name"), [([], "linear"), (["--causal"], "causal-linear")])
def test_the_default_types_follow_causal(command, measurements, flags, name):
    command("bench", *flags)
    ((workload, names, *_),) = measurements
    assert workload.causal == bool(flags) and names[0] == SDPA and name in names


def test_the_table_on_an_ascii_terminal(measurements, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setenv("COLUMNS", "100")
    assert main(["bench", "--dtype", "float64"]) == 0
    output = stream.buffer.getvalue().decode()
    assert "backend: portable" in output and "\\u" not in output
    rows = [line.replace("|", " ").split() for line in output.splitlines()]
    assert [row for row in rows if row and row[0][0].isdigit()] == [
        ["512", "SDPA", "8.0", "1.00x", "1.0"],
        ["512", "linear", "2.0", "4.00x", "-"],
        ["4,096", "SDPA", "skipped:", "[red]\\x1b"],
        ["4,096", "linear", "16.0", "-", "8.0"],
    ]


def test_the_plot_shows_the_results():
    figure = draw(RESULTS, "caption")
    time, memory = figure.axes
    assert [line.get_xydata().tolist() for line in time.lines] == [
        [[512, 8]],
        [[512, 2], [4096, 16]],
    ]
    assert [line.get_xydata().tolist() for line in memory.lines] == [[[512, 1]], [[4096, 8]]]
    assert {scale for a in figure.axes for scale in (a.get_xscale(), a.get_yscale())} == {"log"}
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["SDPA (skipped from 4,096)", "linear"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("result", RESULTS[1:3])
def test_a_plot_with_an_empty_panel(result):
    figure = draw([result], "caption")
    figure.savefig(io.BytesIO(), format="svg")
    assert figure.axes[1].texts[0].get_text() == "not measured"


def test_refusals_come_before_measuring(refusal, measurements, tmp_path, monkeypatch):
    (tmp_path / "folder.png").mkdir()
    assert "Is a directory" in refusal("bench", "--plot", tmp_path / "folder.png")
    assert "No such file" in refusal("bench", "--plot", tmp_path / "absent" / "plot.png")
    assert "must end in" in refusal("bench", "--plot", tmp_path / "plot")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "[plot]" in refusal("bench", "--plot", tmp_path / "plot.png")
    monkeypatch.setattr(triton, "unavailable", lambda: "no GPU")
    assert "no GPU" in refusal("bench", "--backend", "triton")
    assert not measurements


def test_checking_the_destination_changes_nothing(tmp_path):
    old = tmp_path / "old.svg"
    old.write_text("kept")
    check_destination(old)
    check_destination(tmp_path / "new.svg")
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "kept"
