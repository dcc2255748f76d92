from hypothesis import given
from hypothesis import strategies as st

from pathways_plugin.common.errors import invalid
from pathways_plugin.runtime.operations import Operation, OperationQueue


@given(st.data())
def test_any_order_of_arrivals_respects_inputs_order_and_failures(data):
    queue, ran, ordered, doomed = OperationQueue(0, lambda: None), [], [], set()
    uploads = [Operation() for _ in range(3)]
    operations, inputs_of = list(uploads), {}
    arrivals = data.draw(st.permutations(uploads))
    for _ in range(data.draw(st.integers(1, 12))):
        operation = Operation(1, ordered=data.draw(st.booleans()))
        fails = data.draw(st.integers(0, 5)) == 5
        earlier = st.lists(st.sampled_from(operations), max_size=3, unique=True)
        inputs_of[operation] = data.draw(earlier)

        def action(operation=operation, fails=fails):
            assert all(source in ran for source in inputs_of[operation])
            if fails:
                raise invalid("on purpose")
            ran.append(operation)

        operation.action = action
        if fails or doomed.intersection(inputs_of[operation]):
            doomed.add(operation)
        elif operation.ordered:
            ordered.append(operation)
        operations.append(operation)
        queue.submit(operation, inputs_of[operation])
        if arrivals and data.draw(st.booleans()):
            ran.append(arrivals.pop())
            queue.finish(ran[-1])
        queue.run()
    for upload in arrivals:
        ran.append(upload)
        queue.finish(upload)
        queue.run()

    assert set(ran) == set(operations) - doomed
    assert [operation for operation in ran if operation.ordered] == ordered
    assert all(operation.error.message == "on purpose" for operation in doomed)
    room = []
    queue.when_there_is_room(lambda: room.append(True))
    assert room
