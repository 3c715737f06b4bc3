import contextlib
import select
import sys
import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from parmap.system import channel
from parmap.system.channel import ParentEnd, WorkerEnd, socket_pair, wait_for_any


@contextlib.contextmanager
def connected():
    ours, theirs = socket_pair()
    with ours, theirs:
        yield ParentEnd(ours), WorkerEnd(theirs)


def received(parent, count):
    messages = []
    while len(messages) < count:
        assert wait_for_any([parent], 100) == {parent}
        parent.flush()
        messages += parent.receive()
    return messages


@settings(max_examples=15)
@given(sizes=st.lists(st.integers(0, 100) | st.sampled_from([1 << 18, 5 << 20]), max_size=4))
def test_messages_of_any_size_come_back_whole_and_in_order(sizes):
    messages = [bytes([index]) * size for index, size in enumerate(sizes)]
    with connected() as (parent, worker):
        echo = threading.Thread(target=lambda: [worker.send(worker.receive()) for _ in messages])
        for message in messages:
            parent.send(message)
        echo.start()
        assert received(parent, len(messages)) == messages
        echo.join()
        worker.flush()


def test_a_worker_gets_its_next_message_while_a_large_reply_waits_for_the_parent():
    reply = b"r" * (40 << 20)
    with connected() as (parent, worker):
        parent.send(b"next")
        worker.send(reply)
        assert worker.receive() == b"next"
        assert received(parent, 1) == [reply]
        worker.flush()
        parent.socket.close()
        assert worker.receive() is None


def test_each_of_more_workers_than_one_select_takes_is_heard(monkeypatch):
    monkeypatch.delattr(select, "poll", raising=False)
    # Only Windows has the limit, and other systems may allow fewer open files than that.
    if sys.platform != "win32":
        monkeypatch.setattr(channel, "_MOST_SELECTED", 4)
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(connected()) for _ in range(channel._MOST_SELECTED + 2)]
        parents = [parent for parent, _ in pairs]
        assert wait_for_any(parents, 0) == set()
        for parent, worker in (pairs[0], pairs[-1]):
            worker.send(b"here")
            while not (active := wait_for_any(parents, 100)):
                pass
            assert active == {parent} and parent.receive() == [b"here"]
