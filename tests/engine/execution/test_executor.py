"""The seams that the tools build on: launching apart from finishing, and observers."""

import mlx.nn as nn

import workbench as wb
from tests.engine.plain import X, Y, assert_same, network, plainly_trained, trainer_for
from workbench.engine.parity.recording import Recorder
from workbench.engine.tracing.find_refusal import Probe
from workbench.engine.trainer import dry_run
from workbench.profiler.stopwatch import Stopwatch


def test_a_refusal_that_surfaces_after_the_launch_is_cured_by_the_finish():
    trainer = trainer_for(network(nn.Tanh()), gpu=wb.SimulatedGPU(refuse={"tanh": "eval"}))
    with dry_run(trainer, X, Y) as step:
        _, trace = step.executor.finish(step.executor.launch(step.work))
        assert [row.op for row in trace.fallbacks.values()] == ["tanh"]
        assert_same(trainer.model, plainly_trained(network(nn.Tanh()), batch_size=len(X)))
    assert_same(trainer.model, network(nn.Tanh()), 0)


def test_several_observers_watch_one_trace():
    def observe(tracer):
        return [tracer.attach(kind) for kind in (Probe, Recorder, Stopwatch)]

    with dry_run(trainer_for(network(nn.Tanh())), X, Y) as step:
        probe, recorder, stopwatch = step.rehearse(observe)
    ops = {(op.layer, op.op) for op in probe.tracer.trace.ops}
    assert ("layers.1", "tanh") in ops
    assert ops == {(site.calls[0].layer, site.calls[0].op) for site in recorder.sites.values()}
    assert ops == {work[:2] for work in stopwatch.op_outputs}
