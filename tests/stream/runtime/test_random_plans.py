"""Whatever the plan: one sequence, however it is iterated, split or resumed."""

from itertools import chain
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stream.helpers import assert_resumes_everywhere, bag, ns, state_after
from tests.stream.plans import build, plans

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def as_loader_worker(index, count):
    """Real loaders are in test_loaders.py. This tries far more plans in the same time."""
    return mock.patch("parmap.stream.base.loader_share", return_value=(index, count))


@settings(max_examples=120)
@given(plans, st.integers(0, 1))
def test_rows_before_a_checkpoint_and_after_it_are_the_uninterrupted_run(plan, epoch):
    assert_resumes_everywhere(lambda: build(plan), epoch=epoch, limit=40)


@settings(max_examples=60)
@given(plans, st.integers(1, 9))
def test_batches_hold_the_same_rows_and_end_at_the_same_states(plan, size):
    stream = build(plan)
    rows, seen = ns(stream), []
    for batch in stream.iter(size):
        seen += batch["n"]
        resumed = build(plan)
        resumed.load_state_dict(stream.state_dict())
        assert seen + ns(resumed) == rows
    assert seen == rows


@settings(max_examples=25)
@given(plans, st.integers(1, 3))
def test_workers_give_the_same_rows_and_their_states_resume_without_them(plan, workers):
    rows = assert_resumes_everywhere(lambda: build(plan).with_workers(workers), lambda: build(plan), every=7)
    assert rows == list(build(plan))


@settings(max_examples=80)
@given(plans, st.integers(2, 5))
def test_loader_workers_give_each_row_once_and_each_resumes_its_part(plan, count):
    parts = []
    for index in range(count):
        with as_loader_worker(index, count):
            parts.append(assert_resumes_everywhere(lambda: build(plan), every=3))
    assert bag(chain(*parts)) == bag(build(plan))


@settings(max_examples=60)
@given(plans, st.integers(2, 3), st.data())
def test_loader_workers_split_the_rest_of_a_sequence_that_was_begun_without_them(plan, count, data):
    rows = list(build(plan))
    position = data.draw(st.integers(0, len(rows)))
    state = state_after(build(plan), position)

    def resumed():
        stream = build(plan)
        stream.load_state_dict(state)
        return stream

    parts = []
    for index in range(count):
        with as_loader_worker(index, count):
            parts.append(assert_resumes_everywhere(resumed, every=3))
    assert bag(chain(*parts)) == bag(rows[position:])
