import pytest

from parmap.files import remote


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that retries would have slept."""
    waited = []
    monkeypatch.setattr(remote, "sleep", waited.append)
    return waited
