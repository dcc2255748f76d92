import queue

import pytest

from pathways_plugin.common import threads
from pathways_plugin.common.logs import logger


def in_a_thread(work, on_failure):
    threads.start("doomed", work, on_failure=on_failure).join()


def in_a_timer(work, on_failure):
    threads.call_later(0, work, on_failure).join()


def in_a_pool(work, on_failure):
    pool, ended = threads.Pool("doomed", 1, on_failure), queue.SimpleQueue()
    pool.submit(work)
    pool.submit(ended.put, None)  # Its only thread goes on to the next piece of work.
    ended.get()
    pool.close()


WAYS = pytest.mark.parametrize("run", [in_a_thread, in_a_timer, in_a_pool])


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    return caplog


@WAYS
@pytest.mark.parametrize("kind", [ValueError, SystemExit])
def test_a_death_is_logged_and_then_the_owner_is_told(log, run, kind):
    def work():
        raise kind("on purpose")

    logged_before_each_call = []
    run(work, lambda: logged_before_each_call.append(log.text))
    (text,) = logged_before_each_call
    assert "died of an error" in text
    assert f"{kind.__name__}: on purpose" in text


@WAYS
def test_work_that_ends_well_is_no_failure(log, run):
    events = []
    run(lambda: events.append("work"), lambda: events.append("failure"))
    assert (events, log.text) == (["work"], "")


def test_a_thread_gets_its_arguments_and_keeps_no_process_alive():
    seen = []
    thread = threads.start("mine", seen.append, 7, on_failure=threads.carry_on)
    thread.join()
    assert (seen, thread.name, thread.daemon) == ([7], "pathways-mine", True)
