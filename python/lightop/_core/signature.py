"""An op's signature as text, in the syntax of PyTorch's schemas. It is also what a release promises."""

from collections.abc import Collection
from string import ascii_lowercase

from .declaration import DTYPES, Attr, Input, Op

_TYPES = {"bool": "bool", "int": "int", "float": "float", "dtype": "ScalarType?"}


def signature(op: Op, form: int | None = None) -> str:
    """That of a form of the op, by default the latest."""
    form = form or op.forms[-1]
    arguments = [
        _attribute(each) if isinstance(each, Attr) else _tensor(each, op.inputs.index(each))
        for each in op.arguments
        if each.since <= form
    ]
    # A gradient comes with the attribute that asks for it.
    outputs = [t for t in op.outputs if any(isinstance(source, str) or source.since <= form for source in t.dtype)]
    results = [f"Tensor{'?' * t.is_conditional} {t.name}" for t in outputs]
    return f"{op.name}({', '.join(arguments)}) -> ({', '.join(results)})"


def listing(ops: Collection[Op]) -> list[str]:
    """A line for each form of each op, and for each number that an enum or a dtype stands for."""
    forms = [signature(op, form) + f"  # form {form}" * (form > 1) for op in ops for form in op.forms]
    enums = {attr.choices.__name__: attr.choices for op in ops for attr in op.attrs if attr.choices}
    values = [f"{name}.{each.name} = {each.value}" for name in sorted(enums) for each in enums[name]]
    return [*sorted(forms), *values, *(f"dtype.{name} = {code}" for code, name in enumerate(DTYPES))]


def _attribute(attr: Attr) -> str:
    default = int(attr.default) if attr.choices and attr.default is not None else attr.default
    return f"{'SymInt' if attr.varies else _TYPES[attr.kind]} {attr.name}" + ("" if attr.required else f"={default}")


def _tensor(tensor: Input, index: int) -> str:
    laps, letter = divmod(index, len(ascii_lowercase))
    alias = f"({ascii_lowercase[letter] * (laps + 1)}!)" if tensor.mutable else ""
    return f"Tensor{alias}{'?' * tensor.optional} {tensor.name}" + "=None" * (tensor.since > 1)
