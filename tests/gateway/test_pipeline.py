import asyncio

import uvloop

from rawproxy.gateway.pipeline import Pipeline
from rawproxy.net.timers import Timers


def on_a_loop(test):
    async def run():
        clock = [0.0]
        timers = Timers(lambda: clock[0])

        def skip(seconds):
            clock[0] += seconds
            timers.ring()

        test(Pipeline(timers), asyncio.get_running_loop().create_future(), skip, [])
        assert not timers.alarmed

    return lambda: uvloop.run(run())


@on_a_loop
def test_steps_run_at_once_until_one_waits(pipeline, future, skip, seen):
    async def steps():
        seen.append("first")
        seen.append(await future)
        raise KeyError

    pipeline.start(steps(), lambda error: seen.append(type(error)))
    assert seen == ["first"]
    pipeline.settle(future, "second")
    assert seen == ["first", "second", KeyError]


@on_a_loop
def test_cancelling_unwinds_the_step_that_waits(pipeline, future, skip, seen):
    async def steps():
        try:
            await pipeline.within(5, future)
        finally:
            seen.append("unwound")

    pipeline.start(steps(), seen.append)
    pipeline.cancel()
    assert (seen, future.cancelled()) == (["unwound"], True)


@on_a_loop
def test_a_step_that_cancels_its_own_pipeline_is_the_last(pipeline, future, skip, seen):
    async def steps():
        pipeline.cancel()
        await future
        seen.append("went on")

    pipeline.start(steps(), seen.append)
    assert (seen, future.cancelled()) == ([], True)


@on_a_loop
def test_a_wait_that_runs_out_leaves_its_future_alone(pipeline, future, skip, seen):
    async def steps():
        await pipeline.within(5, future)

    pipeline.start(steps(), lambda error: seen.append(type(error)))
    skip(4.9)
    assert not seen
    skip(0.2)
    assert (seen, future.done()) == ([TimeoutError], False)
