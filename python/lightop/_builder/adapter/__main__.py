"""Builds, inspects or ships one framework's adapter, in a process of its own: ACTION FRAMEWORK."""

import importlib
import sys

from . import READY, AdapterBuild

action, framework = sys.argv[1:]
try:
    build = AdapterBuild(framework)
    if action == "inspect" and not build.ready_path():
        state = "is damaged, and will be compiled again" if build.damaged_path() else "will be compiled"
        print(f"{build.recipe.version}; the adapter {state} on first import, or by `lightop build`")
    else:
        path = build.ship() if action == "ship" else build.ensure(force=action == "force")
        importlib.import_module(f"lightop.{framework}")
        name = "" if action == "inspect" else f"{framework} "
        print(f"{name}{build.recipe.version}; {READY}: {path}")
except ImportError as error:
    sys.exit(str(error))
