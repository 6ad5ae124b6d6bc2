"""Functions made from the text of a program, of its guards, or of a shim."""

import functools
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from . import source
from .kit import Kit
from .program import Program, indented

_PLAIN_PART = re.compile(r"_kit\.is_plain\((\w+(?:\.\w+|\[\d+\])+),")


def compiled(kit: Kit, program: Program, name: str, parameters: str, body: Sequence[str], label: str) -> FunctionType:
    text = "\n".join([f"def {name}{parameters}:", *indented(body), ""])
    return source.executed(text, label, name, {**program.namespace, "_kit": kit})


def guard_of(kit: Kit, program: Program, guards: Sequence[str], label: str, held: Sequence[str] = ()) -> FunctionType:
    """A function of the layer, and of the variables `held`."""
    # The variant for the other mode is tried on every call, so it fails first.
    guards = list(dict.fromkeys([*[guard for guard in guards if is_on_mode(guard)][:1], *guards]))
    # Looking a part up is slow, so each is looked up once. Its own parts then have paths from its name.
    for index in range(len(guards)):
        if part := _PLAIN_PART.match(guards[index]):
            path = re.compile(rf"(?<![\w.'\"]){re.escape(part[1])}(?!\w)")
            guards[index] = guards[index].replace(part[1], f"(_part{index} := {part[1]})", 1)
            guards[index + 1 :] = [path.sub(f"_part{index}", guard) for guard in guards[index + 1 :]]
    conditions = [f"        {'and ' * (index > 0)}{guard}" for index, guard in enumerate(guards)]
    body = ["try:", "    return bool(", *(conditions or ["        True"]), "    )"]
    body += ["except (AttributeError, LookupError, NameError, TypeError):", "    return False"]  # a part has gone
    return compiled(kit, program, "holds", f"({', '.join(['self', *held])})", body, f"guard of {label}")


def is_on_mode(guard: str) -> bool:
    return ".training" in guard


def with_own_code(closure: Any, label: str) -> Callable[..., Any]:
    """torch.compile keeps only a few graphs for each code object, and every closure of one function has the same."""
    closure.__code__ = closure.__code__.replace(co_name=re.sub(r"\W", "_", f"{label}_{closure.__code__.co_name}"))
    return closure  # type: ignore[no-any-return]


def redecorated(kit: Kit, function: FunctionType, core: Callable[..., Any], stand_in: Any) -> Any:
    """The function's decorators round another core. They may ask for the name and the variables of what they wrap."""
    *decorators, original = source.decorators_of(function)
    core = with_own_code(core, original.__qualname__)
    if not decorators:
        return core
    signature = source.signature_of(original)
    parameters = [each.replace(default=each.empty) for each in signature.parameters.values()]
    passed = [f"{each}={each}" if each.kind is each.KEYWORD_ONLY else str(each) for each in parameters]
    program, variables = Program(kit.FUNCTION_COMPARISON), original.__code__.co_varnames[len(parameters) :]
    body = [f"return {program.name_for(core)}({', '.join(passed)})"]
    body += [f"{name} = None" for name in variables if name.isidentifier()]
    shim = compiled(kit, program, "core", str(signature.replace(parameters=parameters)), body, original.__qualname__)
    shim.__defaults__, shim.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    return source.decorated_like(function, functools.update_wrapper(shim, original), stand_in)  # type: ignore[arg-type]
