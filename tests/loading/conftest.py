import pytest

from tests.hub_server import as_the_hub, serve_hub


@pytest.fixture(scope="module")
def hub_server(tmp_path_factory):
    with serve_hub(tmp_path_factory.mktemp("hub")) as server:
        yield server


@pytest.fixture
def hub(hub_server, tmp_path, cache_dir):
    """The stand-in Hub, with empty caches on our side. Its repositories last as long as the test's file."""
    hub_server.set(log=[], limited={})
    with as_the_hub(hub_server, tmp_path / "home"):
        yield hub_server
