import json
import re
import sys
import time

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import overspill
from benchmarks.common.processes import process_figure
from overspill._base.timeline import busy_fractions
from overspill._files.machine import cache
from overspill._native import Pool, format_bytes
from support import llama, mlp, regression_loss, train


def test_the_report_accounts_for_every_byte(tight):
    model = overspill.offload(llama(), **tight)
    train(model)
    report = overspill.report(model)
    fields = json.loads(json.dumps(report.to_dict()))

    weight_bytes = 4 * model.num_parameters()
    placed = {role: sum(tiers.values()) for role, tiers in fields["placement_bytes"].items()}
    assert placed["weights"] == placed["gradients"] == weight_bytes
    assert placed["optimizer"] >= 2 * weight_bytes
    assert 0 < fields["peak_bytes"]["ram"] <= fields["budget_bytes"]["ram"]
    assert fields["peak_bytes"]["disk"] >= fields["placement_bytes"]["optimizer"]["disk"]
    moved = fields["moved_bytes"]
    assert moved["disk_written"] >= 4 * fields["placement_bytes"]["optimizer"]["disk"]
    assert moved["disk_read"] >= 3 * fields["placement_bytes"]["optimizer"]["disk"]
    assert (moved["to_device"] > 0) == (moved["from_device"] > 0) == (tight["device"] == "cuda")
    assert 0 < sum(fields["stall_seconds"].values()) < fields["wall_seconds"]
    assert fields["bottleneck"] in {"compute", *fields["stall_seconds"]}
    assert report.advice[0] in str(report)


def test_the_process_peak_has_what_is_outside_the_budgets(tight):
    model, device = overspill.offload(llama(), **tight), tight["device"]
    kept = torch.ones(2**26, dtype=torch.uint8, device=device)
    train(model)
    reserved = torch.cuda.memory_reserved() if device == "cuda" else 0
    del kept
    torch.cuda.empty_cache()

    def kernels_figure():
        return process_figure("self", "status", "VmHWM")

    before, report, after = kernels_figure(), overspill.report(model), kernels_figure()
    peak = report.to_dict()["process_peak_bytes"]
    assert before <= peak["ram"] <= after
    assert peak["gpu"] > reserved if reserved else peak["gpu"] == 0
    assert re.search(rf"budget .*\n  process peak .*{format_bytes(peak['ram'])}", str(report))


def test_the_trace_has_each_lane_and_no_overlap_within_a_row(tight, tmp_path):
    model = overspill.offload(llama(), **tight)
    with overspill.trace(model, tmp_path / "trace.json"):
        train(model)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    lanes = {"compute", "stall", "disk_read", "disk_write", "update"}
    lanes |= {"to_device", "from_device"} if tight["device"] == "cuda" else set()
    assert {span["cat"] for span in spans} == lanes
    assert any(span["name"].startswith("model.layers.3") for span in spans)
    ends = {}
    for span in spans:
        assert span["ts"] >= ends.get(span["tid"], 0)
        ends[span["tid"]] = span["ts"] + span["dur"]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(overspill.Error, match="not offloaded"):
        overspill.report(mlp())
    tracing = overspill.trace(overspill.offload(mlp()), tmp_path / "absent" / "trace.json")
    with pytest.raises(overspill.StorageError, match="absent"), tracing:
        pass


def test_the_time_adds_up_and_rates_need_no_probe(tight):
    model = overspill.offload(llama(), **tight)
    assert "compute 0.00 s" in str(overspill.report(model))
    train(model)
    report = overspill.report(model)
    stalled = sum(report.stall_seconds.values())
    assert report.compute_seconds + stalled == pytest.approx(report.wall_seconds)
    assert {"disk_read", "disk_write", "host_update"} <= set(report.rates)
    assert report.ceilings == {}
    assert (report.cause == "none") == (report.bottleneck == "compute")


def test_rates_are_set_against_what_is_sound_in_the_probe(tight):
    model = overspill.offload(llama(), **tight)
    train(model)
    disk = {"read_bytes_per_second": 7e9, "write_bytes_per_second": "fast"}
    ram = {"adamw_parameters_per_second": 10**400}
    cache.keep({"version": cache.VERSION, "disk": disk, "ram": ram, "gpu": None})
    report = overspill.report(model)
    assert report.ceilings == {"disk_read": 7e9}
    assert f"GB/s, {report.rates['disk_read'] / 7e9:.0%} of 7\n" in str(report)


def test_the_wait_for_a_step_counts_when_only_the_state_is_offloaded():
    model = mlp()
    optimizer = overspill.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    report = overspill.report(model)
    assert 0 < report.stall_seconds["host_update"] <= report.wall_seconds


@pytest.mark.parametrize("has_weights_offloaded", [False, True])
def test_a_stock_optimizers_step_is_not_counted_as_compute(tight, has_weights_offloaded):
    model = mlp(layers=2).to(tight["device"])
    if has_weights_offloaded:
        overspill.offload(model, **tight)
    optimizer = overspill.offload(torch.optim.Adam(model.parameters()))
    regression_loss(model, 0).backward()
    assert overspill.report(model).stall_seconds["optimizer_step"] == 0
    optimizer.step()
    deadline = time.monotonic() + 10  # A step is counted once the GPU has reached its end.
    while not (report := overspill.report(model)).stall_seconds["optimizer_step"]:
        assert time.monotonic() < deadline
    assert 0 < report.stall_seconds["optimizer_step"] <= report.wall_seconds


def test_passes_and_steps_give_the_engines_warning(tight, monkeypatch):
    """When there is one is decided by the clock, and tested in C++."""
    model = overspill.offload(mlp(), **tight)
    optimizer = overspill.AdamW(model.parameters())
    texts = ["at a step", "", "at a pass"]
    monkeypatch.setattr(Pool, "is_losing_time", lambda _: True)
    monkeypatch.setattr(Pool, "warning", lambda *_: texts.pop())
    inputs = torch.ones(1, next(model.parameters()).shape[1], device=tight["device"])
    with pytest.warns(UserWarning, match="at a") as caught:
        (model(inputs) + model(inputs)).sum().backward()
        optimizer.step()
    assert [str(each.message) for each in caught] == ["at a pass", "at a step"]


@pytest.mark.parametrize("trains", [True, False])
def test_a_png_shows_the_lanes_that_were_busy(tight, tmp_path, trains):
    model = overspill.offload(llama(), **tight)
    with overspill.trace(model, tmp_path / "trace.PNG"):
        if trains:
            train(model)
    red, green, blue, _ = np.moveaxis(imread(tmp_path / "trace.PNG", "png"), -1, 0)
    has_compute, has_disk = (blue - red > 0.3).any(), ((red - blue > 0.3) & (green > 0.5)).any()
    assert has_compute == has_disk == trains


def test_a_lane_is_as_high_as_it_was_busy():
    spans = [(2.5, 3.0), (0.5, 2.0), (1.0, 1.25), (1.5, 2.25), (4.5, 4.5)]
    assert busy_fractions(spans, np.arange(6.0)) == pytest.approx([0.5, 1, 0.75, 0, 0])


def test_a_png_is_refused_at_once_without_matplotlib(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    tracing = overspill.trace(overspill.offload(mlp()), tmp_path / "trace.png")
    with pytest.raises(overspill.Error, match="plot extra"), tracing:
        pytest.fail("the work was started")
    assert not (tmp_path / "trace.png").exists()
