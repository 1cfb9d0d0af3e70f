import asyncio
import gc

import mlx.core as mx
import pytest

import workbench as wb
from tests.engine.plain import X, Y, assert_same, fit, network, stateful, trainer_for
from workbench.records.run import record_of


def start(trainer, **options):
    return trainer.start(X, Y, batch_size=8, shuffle=False, verbose=False, **options)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_start_needs_an_event_loop():
    with pytest.raises(wb.WorkbenchError, match=r"call fit\(\)"):
        start(trainer_for(network()))


def test_other_code_between_steps_does_not_change_the_run(gpu):
    async def train():
        trainer = trainer_for(stateful(), gpu=gpu)
        run = start(trainer, steps=250)
        assert (run.status, run.step) == ("running", 0)
        turns = 0
        while run.status == "running":
            mx.eval(mx.random.normal((3,)))
            trainer.predict(X)
            turns += 1
            await asyncio.sleep(0)
        assert await run is run
        assert turns > 1
        return trainer

    expected = trainer_for(stateful(), gpu=gpu)
    fit(expected, steps=250)
    assert_same(asyncio.run(train()).model, expected.model, 0)


def test_pause_resume_and_stop():
    async def control():
        trainer = trainer_for(network())
        run = start(trainer, steps=10**7)
        await until(lambda: run.step)
        run.pause()
        held = run.step
        await asyncio.sleep(0.05)
        assert (run.status, run.step) == ("paused", held)
        with pytest.raises(wb.WorkbenchError, match="already running"):
            fit(trainer)
        run.resume()
        await until(lambda: run.step > held)
        run.pause()
        run.stop()
        assert fit(trainer).status == "finished"
        assert (await run).status == "stopped"

    asyncio.run(control())


def test_awaiting_a_failed_run_raises_its_error():
    async def fail():
        run = start(trainer_for(network(lambda x: 1 / 0)))
        await until(lambda: run.status == "failed")
        with pytest.raises(ZeroDivisionError):
            await run

    asyncio.run(fail())


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_cancelling_the_wait_interrupts_the_run(seconds):
    async def cancel():
        run = start(trainer_for(network()), steps=10**7)
        waiting = asyncio.ensure_future(run)
        await asyncio.sleep(seconds)
        waiting.cancel()
        await asyncio.wait([waiting])
        assert run.status == "interrupted"

    asyncio.run(cancel())


def test_a_blocking_run_can_be_stopped_and_not_paused():
    trainer = trainer_for(network())
    assert fit(trainer, callbacks=[lambda event: trainer.run.stop()]).step == 1
    with pytest.raises(wb.WorkbenchError, match=r"Use trainer\.start"):
        fit(trainer, callbacks=[lambda event: trainer.run.pause()])


def test_a_run_goes_on_when_nothing_else_holds_its_trainer():
    async def train():
        run = start(trainer_for(network()), steps=50)
        gc.collect()
        return await run

    assert asyncio.run(train()).step == 50


def test_a_pause_of_a_stopped_run_takes_no_time_from_the_next():
    async def train():
        trainer = trainer_for(network())
        run = start(trainer, steps=10**7)
        await until(lambda: run.step)
        run.pause()
        await asyncio.sleep(0.3)
        run.stop()
        return await start(trainer, steps=3)

    assert min(record_of(asyncio.run(train())).clock.column("seconds")) > 0
