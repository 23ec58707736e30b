import json

import pytest

import overspill
from support import llama, mlp, train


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
