import functools
import json
import logging

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.core import erf

import workbench as wb
from tests.engine.plain import (
    LABELS,
    X,
    Y,
    arrays,
    assert_same,
    fit,
    line_of,
    network,
    plainly_trained,
    rows,
    stateful,
    trainer_for,
)
from workbench.engine.placement.layers import Layers
from workbench.engine.placement.rules import Placement
from workbench.engine.training.front import log_of


def devices_of(plan, op=None):
    return {(row.layer, row.device, row.reason) for row in plan.ops if op in (None, row.op)}


def test_a_layer_is_built_on_its_devices_stream_from_the_next_step():
    streams, gpu = [], wb.SimulatedGPU()

    def look(x):
        streams.append(mx.default_stream(mx.default_device()))
        return x

    trainer = trainer_for(stateful(look), gpu=gpu)
    run = fit(trainer, steps=2, callbacks=[lambda event: trainer.place("layers.1", "cpu")])
    assert streams == [gpu.stream, mx.default_stream(mx.cpu)]
    assert [(change.step, change.summary) for change in run._record.placements[1:]] == [
        (2, "layers.1 on cpu")
    ]


def test_moving_layers_mid_run_loses_nothing(gpu):
    trainer = trainer_for(stateful(), gpu=gpu)
    moves = iter([("layers.1", "cpu"), ("<optimizer>", "cpu"), ("layers.1", "auto"), ("*", "cpu")])
    fit(trainer, callbacks=[lambda event: trainer.place(*next(moves))])
    assert_same(trainer.model, plainly_trained(stateful()))


def _add_in_place(x):
    x += 1
    return x


def _assign(x):
    x[:, 0] = 0
    return x


@pytest.mark.parametrize(
    ("op", "layer"),
    [
        ("matmul", lambda x: x @ mx.eye(4)),
        ("sum", lambda x: x - x.sum() / 99),
        ("subtract", lambda x: 1 - x),
        ("add", _add_in_place),
        ("setitem", _assign),
        ("getitem", lambda x: x[:, ::-1]),
        ("at.add", lambda x: x.at[mx.array([0])].add(1)),
        ("transpose", lambda x: x.T.T),
        ("erf", lambda x: erf(x)),
        ("sin", (lambda op: lambda x: op(x))(mx.sin)),
        ("softmax", functools.partial(mx.softmax, axis=1)),
        ("maximum", nn.ReLU()),
        ("erf", nn.GELU()),
        ("max", nn.Sequential(lambda x: mx.repeat(x, 2, 0)[None], nn.MaxPool1d(2), mx.squeeze)),
        ("squeeze", nn.Sequential(lambda x: x[None], mx.squeeze)),
    ],
)
def test_an_op_is_placed_however_it_is_written(op, layer):
    # The stand-in corrupts this op, so right weights prove that it ran elsewhere, both ways.
    faulty = wb.SimulatedGPU(skew={op: 3.0}, skew_gradient={op: 3.0})
    expected = plainly_trained(network(layer))
    for placed in (False, True):
        trainer = trainer_for(network(layer), gpu=faulty, device="cpu")
        trainer.place("layers.1", "gpu")
        if placed:
            trainer.place("layers.1", "cpu", op=op)
        fit(trainer)
        same = np.allclose(
            arrays(trainer.model)["layers.0.bias"], arrays(expected)["layers.0.bias"]
        )
        assert same == placed


def test_a_method_other_than_call_is_its_layers(gpu):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(3, 4)

        def __call__(self, tokens):
            return self.embed.as_linear(mx.tanh(self.embed(tokens)))

    trainer = trainer_for(Tied(), loss="cross_entropy", gpu=gpu)
    trainer.place(nn.Embedding, "cpu")
    plan = trainer.plan(LABELS, LABELS)
    assert devices_of(plan, "matmul") == {("embed", "cpu", "rule")}
    assert devices_of(plan, "tanh") == {("", "gpu", "default")}
    assert [segment.device for segment in plan.segments] == ["cpu", "gpu", "cpu", "gpu"]


def test_a_custom_gradient_runs_where_its_layer_does(gpu):
    @mx.custom_function
    def double(x):
        return x * 2

    @double.vjp
    def _(x, cotangent, output):
        return mx.add(cotangent, cotangent)

    trainer = trainer_for(network(double), gpu=gpu)
    trainer.place("layers.1", "cpu")
    plan = trainer.plan(X, Y)
    assert [(op.op, op.device) for op in plan.ops if op.layer == "layers.1"] == [
        ("multiply", "cpu"),
        ("add", "cpu"),
    ]
    fit(trainer)
    assert_same(trainer.model, plainly_trained(network(double)))


def test_streams_in_the_users_code_beat_every_rule(gpu):
    def explicit(x):
        x = mx.exp(x, stream=mx.cpu)
        with mx.stream(mx.cpu):
            x = mx.log(x)
            return mx.sin(x, stream=mx.gpu)

    trainer = trainer_for(network(explicit), gpu=gpu)
    trainer.place("*", "gpu", op="exp")
    trainer.place("*", "cpu", op="sin")
    ops = [op for op in trainer.plan(X, Y).ops if op.layer == "layers.1"]
    assert [(op.device, op.reason) for op in ops] == [("cpu", "code")] * 2 + [("gpu", "code")]
    assert (ops[0].source, ops[0].shape, ops[0].dtype) == (line_of(explicit, 1), (20, 4), "float32")


_MODEL = nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1))), nn.ReLU())
_PATHS = [path for path, _ in _MODEL.named_modules()]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["*", *_PATHS]),
            st.sampled_from(["cpu", "gpu", "auto"]),
            st.sampled_from([None, "matmul", "exp"]),
        )
    ),
    st.sampled_from(_PATHS),
)
def test_an_op_rule_beats_a_deeper_one_which_beats_a_later_one(calls, path):
    placement, standing = Placement(Layers(_MODEL)), {}
    for order, (layers, device, op) in enumerate(calls):
        placement = placement.with_rule(layers, device, op)
        standing[layers, op] = (op is not None, len(layers.strip("*")), order, device)
    covering = [
        rank
        for (layers, op), rank in standing.items()
        if rank[-1] != "auto" and op != "exp" and path.startswith(layers.strip("*"))
    ]
    reread = placement.from_json(json.loads(json.dumps(placement.to_json())))
    for each in (placement, reread):
        rule = each.rule_for(path, "addmm")
        assert (rule and rule.device) == (max(covering)[-1] if covering else None)


def test_auto_removes_a_shared_layers_rule_by_any_of_its_paths():
    shared = nn.Tanh()
    trainer = trainer_for(network(shared, shared))
    trainer.place("layers.2", "cpu")
    trainer.place("layers.1", "auto")
    assert trainer.placement["rules"] == []


def test_globs_modules_and_classes_name_layers():
    trainer = trainer_for(_MODEL, gpu=wb.SimulatedGPU())

    def on_cpu(*rules):
        trainer.placement = []
        for rule in rules:
            trainer.place(*rule)
        return {row.layer for row in log_of(trainer).placed.plan().layers if row.device == "cpu"}

    inner = {"layers.0.layers.1", "layers.0.layers.1.layers.0"}
    assert on_cpu((_MODEL.layers[0].layers[1], "cpu")) == inner
    assert on_cpu((nn.Linear, "cpu")) == {"layers.0.layers.0", "layers.0.layers.1.layers.0"}
    assert on_cpu(("layers.0.layers.1", "cpu"), ("layers.*", "gpu")) == inner
    assert on_cpu(("*", "cpu"), (_MODEL, "gpu")) == {"<loss>", "<optimizer>"}


@pytest.mark.parametrize(
    ("arguments", "op", "message"),
    [
        (("layer.1", "cpu"), None, "No layer matches 'layer.1'. Did you mean 'layers.1'"),
        (("layers.1", "cpuu"), None, "Did you mean 'cpu'"),
        (("layers.1", "cpu"), "svd", "Did you mean 'linalg.svd'"),
        (("layers.1", "cpu"), "conv2D", "Did you mean 'conv2d'"),
        ((nn.Linear(1, 1), "cpu"), None, "not part of the model"),
        ((nn.Conv2d, "cpu"), None, "No layer is of class Conv2d"),
        ((1, "cpu"), None, "Cannot place 1"),
    ],
)
def test_a_bad_rule_is_refused(arguments, op, message):
    trainer = trainer_for(network())
    with pytest.raises(wb.PlacementError, match=message):
        trainer.place(*arguments, op=op)
    assert trainer.placement["rules"] == []


@pytest.mark.parametrize(
    "value", ["cpu", {"version": 3, "rules": []}, [{"layers": "*"}], {"layers.0": "cpu"}, None]
)
def test_a_bad_placement_leaves_the_rules(value):
    trainer = trainer_for(network())
    trainer.place("layers.0", "cpu")
    with pytest.raises(wb.PlacementError):
        trainer.placement = value
    assert trainer.placement["rules"] == [{"layers": "layers.0", "op": None, "device": "cpu"}]


def test_a_rule_that_matches_no_op_is_reported_once_in_each_run(caplog):
    trainer = trainer_for(network())
    trainer.place("layers.0", "cpu", op="conv2d")
    trainer.place("layers.0", "cpu", op="matmul")
    for runs in (1, 2):
        run = fit(trainer, epochs=2)
        assert [(row.code, row.layer) for row in run.findings] == [("unused-rule", "layers.0")]
        assert caplog.text.count("matches no op") == runs


def test_plan_changes_nothing_and_foresees_a_refusal_at_evaluation():
    trainer = trainer_for(stateful(nn.Tanh()), gpu=wb.SimulatedGPU(refuse={"tanh": "eval"}))
    before, key = arrays(trainer.model), mx.random.state[0].tolist()
    plan = trainer.plan(X, Y)
    assert devices_of(plan, "tanh") == {("layers.1", "cpu", "fallback")}
    assert "simulated" in str(plan)
    assert len(plan.ops.to_pandas()) == sum(segment.count for segment in plan.segments)
    assert_same(trainer.model, before, 0)
    assert mx.random.state[0].tolist() == key
    assert (rows(trainer), set(trainer.optimizer.state)) == ([], {"step", "learning_rate"})


def test_plan_uses_the_latest_full_batch_even_after_a_load(tmp_path):
    trainer = trainer_for(network())
    with pytest.raises(wb.WorkbenchError, match="no batch"):
        trainer.plan()
    fit(trainer)
    trainer.save(tmp_path / "saved")
    trainer.load(tmp_path / "saved")
    assert trainer.plan().layers[0].shape == (8, 3)  # The epoch ended on a batch of 4.


@pytest.mark.skipif(wb.has_gpu(), reason="needs a machine with no GPU")
def test_asking_for_a_missing_gpu_logs_one_row():
    trainer = trainer_for(network(lambda x: mx.abs(x, stream=mx.gpu)), device="gpu")
    trainer.place("layers.0", "gpu")
    fit(trainer)
    assert [(row.kind, row.count) for row in trainer.fallbacks] == [("no-gpu", 3)]
    assert {op.device for op in trainer.plan().ops} == {"cpu"}
    assert [row.available for row in wb.devices()] == [True, False]
    with pytest.raises(wb.FallbackError, match="there is none"):
        fit(trainer_for(network(), device="gpu", fallback="error"))


def test_the_environment_forces_the_cpu_and_logs_each_decision(gpu, monkeypatch, caplog):
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    monkeypatch.setenv("WORKBENCH_LOG", "debug")
    try:
        trainer = trainer_for(network(lambda x: mx.abs(x, stream=mx.gpu)), device="gpu", gpu=gpu)
        fit(trainer)
    finally:
        logging.getLogger("workbench").setLevel(logging.NOTSET)
    assert {op.device for op in trainer.plan().ops} == {"cpu"}
    assert "layers.0: addmm on cpu" in caplog.text
    assert rows(trainer) == []
