"""Where the operating system keeps its own files."""

import os
import sys

if sys.platform == "win32":
    SYSTEM_FOLDERS = [os.environ[name] for name in ("SYSTEMROOT", "PROGRAMFILES") if name in os.environ]
else:
    SYSTEM_FOLDERS = [
        *("/proc", "/sys", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/dev/fd", "/dev/stdin", "/dev/null"),
        *("/run/secrets", "/run/user", "/run/systemd", "/var/run", "/var/cache", "/usr/local/cuda"),
        *(f"/usr/{local}{name}" for local in ("", "local/") for name in ("bin", "sbin", "lib", "lib64", "share")),
        *(("/System/Library", "/Library", "/private/etc", "/opt/homebrew") if sys.platform == "darwin" else ()),
    ]
