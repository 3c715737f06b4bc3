"""What the tests need to know of the versions that are installed."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def has(package, least):
    return Version(version(package)) >= Version(least)


def needs(package, least, because):
    """Skip a test where an older version of a package is installed. `because` is what that version lacks."""
    return pytest.mark.skipif(not has(package, least), reason=f"{package} before {least} {because}")
