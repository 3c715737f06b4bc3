"""What differs between operating systems stays in `system/`."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

import parmap

PACKAGE = Path(parmap.__file__).parent
# The keeper is a script of its own that starts Ray, which parmap refuses on Windows.
EXEMPT = ("system/", "execution/backends/ray/keeper.py")
PARTLY_PORTABLE = {"os", "signal", "socket", "mmap", "faulthandler", "errno", "subprocess"}
NOT_PORTABLE = re.compile(
    r"(fcntl|select|resource|pwd|grp|termios|msvcrt|winreg|_winapi|platform\.system|sys\.platform"
    r"|os\.(name|uname|fork|pipe|kill|killpg|setsid|wait\w*|pread|pwrite|get[ug]id|sched_\w+|register_at_fork|sysconf)"
    r"|signal\.(SIG(?!INT|TERM|_)\w+|pthread_\w+|alarm|setitimer)|socket\.(socketpair|AF_UNIX|MSG_\w+))(\..*)?"
    r"|/(proc|sys|dev)/\S*|_at_fork_reinit"
)


def faults_in(source):
    """Name what some system lacks: by the list above, or since this very system does."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in {*PARTLY_PORTABLE, "sys", "platform"}:
            names = [f"{node.value.id}.{node.attr}"]
        elif isinstance(node, ast.Attribute) and node.attr == "_at_fork_reinit":
            names = [node.attr]
        elif isinstance(node, ast.Constant) and str(node.value).startswith("/"):
            names = [node.value]
        else:
            continue
        for name in names:
            module, _, member = name.partition(".")
            is_checked = module in PARTLY_PORTABLE and member.isidentifier()
            if (is_checked and not hasattr(import_module(module), member)) or NOT_PORTABLE.fullmatch(name):
                yield f"line {node.lineno}: {name}"


def test_no_other_package_tests_the_platform_or_makes_a_call_that_one_lacks():
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    sources = {name: path.read_bytes() for name, path in paths.items() if not name.startswith(EXEMPT)}
    assert len(sources) > 100
    assert [f"{name}, {fault}" for name, source in sources.items() for fault in faults_in(source)] == []


@pytest.mark.parametrize(
    "source", ["import fcntl", "from os import fork", "signal.SIGKILL", "sys.platform", "os.absent", "open('/proc/1')"]
)
def test_each_kind_of_fault_is_seen(source):
    assert len(list(faults_in(source))) == 1
