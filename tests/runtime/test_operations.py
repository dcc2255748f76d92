from hypothesis import given
from hypothesis import strategies as st

from pathways_plugin.common.errors import invalid
from pathways_plugin.runtime.operations import Operation, OperationQueue


@given(st.data())
def test_any_order_of_arrivals_respects_inputs_order_and_failures(data):
    queue, ran, ordered, doomed = OperationQueue(0, lambda: None), [], [], set()
    uploads = [Operation() for _ in range(3)]
    jobs, inputs_of = list(uploads), {}
    arrivals = data.draw(st.permutations(uploads))
    for _ in range(data.draw(st.integers(1, 12))):
        job, fails = (
            Operation(1, ordered=data.draw(st.booleans())),
            data.draw(st.integers(0, 5)) == 5,
        )
        inputs_of[job] = data.draw(st.lists(st.sampled_from(jobs), max_size=3, unique=True))

        def action(job=job, fails=fails):
            assert all(source in ran for source in inputs_of[job])
            if fails:
                raise invalid("on purpose")
            ran.append(job)

        job.action = action
        if fails or doomed.intersection(inputs_of[job]):
            doomed.add(job)
        elif job.ordered:
            ordered.append(job)
        jobs.append(job)
        queue.submit(job, inputs_of[job])
        if arrivals and data.draw(st.booleans()):
            ran.append(arrivals.pop())
            queue.finish(ran[-1])
        queue.run()
    for upload in arrivals:
        ran.append(upload)
        queue.finish(upload)
        queue.run()

    assert set(ran) == set(jobs) - doomed
    assert [job for job in ran if job.ordered] == ordered
    assert all(job.error.message == "on purpose" for job in doomed)
    room = []
    queue.when_there_is_room(lambda: room.append(True))
    assert room
