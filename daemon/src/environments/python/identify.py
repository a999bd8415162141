"""Says what decides whether an environment suits this Python."""

import json
import os
import sys
import sysconfig


def c_library() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or "musl"
    except (OSError, ValueError):
        return "musl"


abi = sysconfig.get_config_var("EXT_SUFFIX").split(".")[1]
identity = {
    # Installed programs name the interpreter in their first line.
    "name": f"{abi}, {c_library()}, {sys.executable}",
    "version": sys.version.split()[0],
    "cache_tag": sys.implementation.cache_tag,
    "site": os.path.relpath(sysconfig.get_path("purelib", "posix_user", {"userbase": "/"}), "/"),
}
print(json.dumps(identity))
