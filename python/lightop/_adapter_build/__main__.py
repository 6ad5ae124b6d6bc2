"""Builds or inspects one framework's adapter, in a process of its own: ACTION FRAMEWORK."""

import importlib
import sys

from . import AdapterBuild

action, framework = sys.argv[1:]
try:
    build = AdapterBuild(framework)
    if action == "inspect" and not build.path.exists():
        print(f"{build.recipe.version}; the adapter will be compiled on first import, or by `lightop build`")
    else:
        build.ensure(force=action == "force")
        importlib.import_module(f"lightop.{framework}")
        name = "" if action == "inspect" else f"{framework} "
        print(f"{name}{build.recipe.version}; the adapter is ready: {build.path}")
except ImportError as error:
    sys.exit(str(error))
