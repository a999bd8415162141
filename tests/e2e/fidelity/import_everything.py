"""Imports every module of the standard library, and prints how each went."""

import importlib
import os
import pkgutil
import sys
import warnings

# Programs and test suites, which act when they are imported.
NOT_LIBRARIES = {"__main__", "antigravity", "idlelib", "test", "tests", "this", "turtledemo"}


def load(name):
    if name.rpartition(".")[2] in NOT_LIBRARIES:
        return
    try:
        module = importlib.import_module(name)
    except Exception as error:
        print(name, repr(error))
        return
    print(name, "ok")
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        load(f"{name}.{child.name}")


warnings.simplefilter("ignore")
library = os.path.dirname(os.__file__)
on_disk = pkgutil.iter_modules([library, os.path.join(library, "lib-dynload")])
for top_level in sorted({*sys.builtin_module_names, *(module.name for module in on_disk)}):
    load(top_level)
