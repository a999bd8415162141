"""Gives matplotlib the writable folder that it insists on, with the fonts already listed."""

import os

_LISTED = "/.emberd/env/.emberd/matplotlib"
_FOLDER = "/tmp/.matplotlib"

if os.environ.setdefault("MPLCONFIGDIR", _FOLDER) == _FOLDER:
    try:
        os.makedirs(_FOLDER, exist_ok=True)
        for _name in os.listdir(_LISTED):
            os.symlink(f"{_LISTED}/{_name}", f"{_FOLDER}/{_name}")
    except OSError:
        # Another interpreter in this sandbox has been here.
        pass
