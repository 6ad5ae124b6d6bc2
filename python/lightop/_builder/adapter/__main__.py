"""Builds or inspects one framework's adapter, in a process of its own: ACTION FRAMEWORK."""

import importlib
import sys

from . import READY, AdapterBuild

action, framework = sys.argv[1:]
try:
    build = AdapterBuild(framework)
    if action == "inspect" and not build.is_ready():
        state = "is damaged, and will be compiled again" if build.is_damaged() else "will be compiled"
        print(f"{build.recipe.version}; the adapter {state} on first import, or by `lightop build`")
    else:
        build.ensure(force=action == "force")
        importlib.import_module(f"lightop.{framework}")
        name = "" if action == "inspect" else f"{framework} "
        print(f"{name}{build.recipe.version}; {READY}: {build.path}")
except ImportError as error:
    sys.exit(str(error))
