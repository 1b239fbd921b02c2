"""Ctrl-C at each instruction of a call leaves no slot busy, and no memory lost or freed early."""

import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import vulkite
from tests.api.test_api import affine
from tests.fake_driver import Driver
from vulkite.runtime import transfers

SOURCE = Path(vulkite.__file__).parent
WATCHED = tuple(str(SOURCE / name) for name in ("runtime", "model.py", "frames.py"))
SMALL, LARGER = np.arange(4, dtype="f"), np.arange(300, dtype="f")
CALLS = {
    "run": lambda model: model.run(SMALL),
    "a larger size": lambda model: model.run(LARGER),
    "map": lambda model: list(model.map([SMALL] * 3, in_flight=2)),
    "frame": lambda model: model.frame(SMALL)(),
    "time": lambda model: model.time(SMALL),
    "close": lambda model: model.close(),
}


def traced(call, at_instruction):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(WATCHED):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            at_instruction((frame.f_code, frame.f_lasti))
        return trace

    gc.disable()  # A finalizer of some other test's model would swallow the interrupt.
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before tracing starts.
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
        gc.enable()


def instructions(call):
    seen = {}
    traced(call, seen.setdefault)
    return list(seen)


def interrupted(call, place):
    """The exception, whose traceback keeps every local alive, as an interactive session does."""

    def interrupt(here):
        if here == place:
            raise KeyboardInterrupt

    try:
        traced(call, interrupt)
    except KeyboardInterrupt as error:
        return error


@pytest.fixture(scope="module")
def program():
    return vulkite.compile(affine(["n"])).program


@pytest.fixture
def poisoned_buffers():
    """Left out: it would be interrupted too."""


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_instruction(name, program, request):
    driver, call = Driver(), CALLS[name]
    device = driver.open()

    def ready():
        model = vulkite.Model(program, device)
        list(model.map([SMALL] * 2))
        return model

    with ready() as model:
        places = instructions(lambda: call(model))
    if not request.config.getoption("--full"):
        places = places[:: 1 + len(places) // 40]
    for number, place in enumerate(places):
        model = ready()
        error = interrupted(lambda model=model: call(model), place)
        if name == "frame":  # One that was made owns its slot for as long as it is reachable.
            error = None
        if number % 2 and name != "close":
            with ThreadPoolExecutor(1) as thread:  # It would hang on a lock that was left held.
                results = thread.submit(list, model.map([-SMALL] * 2)).result(30)
            np.testing.assert_array_equal(results, [1 - 2 * SMALL] * 2)
            assert model.memory["input"] <= 2 * LARGER.nbytes
        driver.closing = name != "map"  # There, one slot may be freed while the other is at work.
        model.close()
        driver.closing = False
        assert (driver.faults, driver.live, driver.unfinished) == ([], set(), set()), (place, error)
    assert len(places) > 10


def test_ctrl_c_during_clean_up_too(program):
    driver = Driver()
    model = vulkite.Model(program, driver.open())
    model(SMALL)

    def interrupt(*_):
        raise KeyboardInterrupt

    driver.vkGetFenceStatus = driver.vkQueueWaitIdle = interrupt
    with pytest.raises(KeyboardInterrupt):
        model(SMALL)
    del driver.vkGetFenceStatus, driver.vkQueueWaitIdle
    assert driver.unfinished
    driver.closing = True
    np.testing.assert_array_equal(model(LARGER), 2 * LARGER + 1)  # This replaces the buffers.
    model.close()
    assert (driver.faults, driver.live) == ([], set())


def test_closing_waits_for_a_frame_in_a_cycle(program):
    driver = Driver()
    frame = vulkite.Model(program, driver.open()).frame(SMALL)
    frame.cycle = frame
    gc.collect()
    np.testing.assert_array_equal(frame(), 2 * SMALL + 1)
    del frame
    gc.collect()
    assert (driver.faults, driver.live) == ([], set())


def test_an_abandoned_copy_is_waited_for():
    started, may_end, ended = threading.Event(), threading.Event(), itertools.count()

    class Slow(np.ndarray):
        def __setitem__(self, index, value):
            if threading.current_thread() is threading.main_thread():
                started.wait(5)
                raise KeyboardInterrupt
            started.set()
            may_end.wait(5)
            next(ended)

    source = np.zeros(2 << 20, np.uint8)
    with pytest.raises(KeyboardInterrupt):
        transfers.Mapped([source.copy().view(Slow)], 0).write(source)
    if not started.is_set():
        pytest.skip("needs two cores")
    threading.Timer(0.05, may_end.set).start()
    transfers.settle()
    assert next(ended) == 1
