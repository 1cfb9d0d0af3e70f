"""The arithmetic from readings to rows, on a fake clock, and the counts of operations."""

import mlx.core as mx
import numpy as np
import pytest

from tests.profiler.models import by_layer, mlp, trainer_of
from workbench.engine.backend.calls import Call
from workbench.engine.tracing.tracer import Tracer
from workbench.engine.training.front import log_of
from workbench.profiler.flops import forward_flops
from workbench.profiler.stopwatch import OTHER, Reading, Stopwatch, Work
from workbench.profiler.tables import Times

PRODUCT = Work("layers.0", "addmm", "cpu", "default")
TANH = Work("layers.1", "tanh", "gpu", "default")


def times_of(*passes):
    """Each pass is (work, phase, milliseconds). A wait costs 1 ms on the CPU, and 2 on the GPU."""
    routing, stopwatches = log_of(trainer_of(mlp())).placed.routing, []
    for readings in passes:
        stopwatch = Stopwatch(Tracer(routing))
        stopwatch.readings = [Reading(work, phase, ms / 1000) for work, phase, ms in readings]
        stopwatch.sync_seconds.update(cpu=[0.001, 0.001, 0.05], gpu=[0.002])
        stopwatch.op_outputs[PRODUCT].add(mx.zeros((2, 4)), flops_each=1_000_000)
        stopwatch.op_outputs[TANH].add(mx.zeros((2, 4)))
        stopwatches.append(stopwatch)
    return Times(stopwatches)


def test_rows_are_medians_less_each_devices_wait():
    times = times_of(
        *(
            [(PRODUCT, "forward", ms), (TANH, "forward", 3), (PRODUCT, "backward", 11)]
            for ms in (4, 5, 500, 5, 6)
        )
    )
    product, tanh = times.ops()
    assert (product.forward_ms, product.backward_ms) == pytest.approx((4, 10))
    assert product.spread_ms == pytest.approx(1)
    assert product.gflops == pytest.approx(2)
    assert (tanh.total_ms, tanh.gflops) == (pytest.approx(1), None)
    layers = by_layer(times.layers([product, tanh]))
    assert (layers[""].self_ms, layers[""].total_ms) == pytest.approx((0, 15))
    assert [(span.device, round(span.start_ms), round(span.ms)) for span in times.timeline()] == [
        ("cpu", 0, 4),
        ("gpu", 4, 1),
        ("cpu", 5, 10),
    ]


def test_no_time_is_negative_and_idle_waits_make_no_row():
    readings = [(PRODUCT, "forward", 0.4), (Work("layers.0", OTHER, "cpu"), "forward", 1.5)]
    (row,) = times_of(readings, readings, readings).ops()
    assert (row.op, row.total_ms) == ("addmm", 0)


def test_the_cost_of_the_taps_is_taken_out():
    stopwatch = Stopwatch(Tracer(log_of(trainer_of(mlp())).placed.routing))
    stopwatch.readings = [Reading(PRODUCT, "forward", 0.010, taps=4)]
    stopwatch.sync_seconds["cpu"], stopwatch.tap_seconds["cpu"] = [0.001], [0.0005]
    assert Times([stopwatch] * 3).ops()[0].forward_ms == pytest.approx(7)


def ones(*shape):
    return mx.ones(shape)


@pytest.mark.parametrize(
    ("op", "args", "kwargs"),
    [
        ("matmul", (ones(2, 3, 5), ones(5, 7)), {}),
        ("matmul", (ones(5), ones(5)), {}),
        ("addmm", (mx.zeros(7), ones(3, 5), ones(5, 7)), {}),
        ("conv1d", (ones(2, 9, 4), ones(6, 3, 2)), {"groups": 2, "stride": 2}),
        ("conv2d", (ones(2, 8, 8, 3), ones(5, 3, 2, 3)), {"dilation": 2}),
        ("conv_transpose2d", (ones(2, 4, 4, 3), ones(5, 3, 2, 3)), {"stride": 2}),
        ("quantized_matmul", (ones(3, 64), *mx.quantize(ones(5, 64))), {}),
    ],
)
def test_flops_are_twice_the_products_that_ones_add_up(op, args, kwargs):
    call = Call("", op, getattr(mx, op), args, kwargs)
    output = call.build()
    assert forward_flops(call, output) == 2 * round(np.array(output).sum())


def test_attention_counts_its_two_products():
    q, k, v = ones(2, 4, 3, 8), ones(2, 2, 5, 8), ones(2, 2, 5, 6)
    call = Call("", "fast.scaled_dot_product_attention", None, (q,), {"k": k, "v": v})
    output = mx.fast.scaled_dot_product_attention(q, k, v, scale=1.0)
    assert forward_flops(call, output) == 2 * (2 * 4 * 3) * 5 * (8 + 6)


def test_as_much_of_a_row_as_a_wait_varies_counts_as_noise():
    # The CPU's waits vary by 49 ms, and the GPU's not at all.
    readings = [(PRODUCT, "forward", 11), (PRODUCT, "backward", 101), (TANH, "forward", 7)]
    assert times_of(readings, readings, readings).noise_ms == pytest.approx(10 + 49)
