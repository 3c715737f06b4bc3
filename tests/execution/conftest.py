import inspect
import os
import re
from pathlib import Path

import pytest

from tests.execution.ray_driver import RayDriver


@pytest.fixture(scope="session")
def plugin_folder(tmp_path_factory):
    """The backend from docs/backends.md, laid out as pip would install it."""
    folder = tmp_path_factory.mktemp("plugin")
    page = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")
    (folder / "my_package.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1])
    info = folder / "my_package-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[parmap.backends]\nsubprocess = my_package:SubprocessExecutor\n")
    return folder


@pytest.fixture
def name(request, plugin_folder, monkeypatch):
    """A backend with its start method, by indirect parametrization. A test on "ray" runs in the module's driver."""
    if request.param == "subprocess":
        monkeypatch.syspath_prepend(plugin_folder)
        monkeypatch.setenv("PYTHONPATH", str(plugin_folder), prepend=os.pathsep)
        monkeypatch.setattr("parmap.execution.backends.registry._registered", {})
    elif request.param == "ray":
        request.node.ray_driver = request.getfixturevalue("ray_driver")
    return request.param


@pytest.fixture(scope="module")
def ray_driver(request):
    driver = RayDriver(getattr(request.module, "RAY_NODES", [{"num_cpus": 4}]))
    yield driver
    driver.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not hasattr(pyfuncitem, "ray_driver"):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    pyfuncitem.ray_driver.run(pyfuncitem.obj, {name: pyfuncitem.funcargs[name] for name in names})
    return True
