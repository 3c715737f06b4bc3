"""What another test's garbage warns of, when the collector comes by, fails no test that counts warnings."""

import asyncio
import gc
import warnings

import pytest


def collect_an_unclosed_loop():
    asyncio.new_event_loop()
    gc.collect()


def test_garbage_adds_nothing_to_the_warnings_that_a_test_counts():
    with pytest.warns(UserWarning) as caught:
        collect_an_unclosed_loop()
        warnings.warn("expected", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["expected"]


@pytest.mark.filterwarnings("error")
def test_garbage_raises_nothing_where_warnings_are_errors():
    collect_an_unclosed_loop()
    with pytest.raises(UserWarning):
        warnings.warn("an error", stacklevel=1)
