"""What is known of a module that was taken over. Modules of which the same is known share one record.

Before each call, a compiled model tests every value that its `forward`s read. It tests one in a global table once, and
a module's own for each module. So `forward` reads only a key from its module, and the rest from the table.
"""

from __future__ import annotations

from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import dtype, nn

from cubinery.torch._proof.interpreter import CONSTANTS, Unproven
from cubinery.torch._served import Cases
from cubinery.torch._weights import Form

_table: dict[str, Findings] = {}


class Findings:
    def __init__(self, served: Cases, form: Form, formulas: tuple) -> None:
        #: In any other case, the `forward` of the module's own class runs.
        self.served = served
        #: Of the weight for which those were found.
        self.form = form
        #: For the `forward` of the module's own class, which runs when none of them holds.
        self.formulas = formulas


def attributes(served: Cases = (), form: Form | None = None, formulas: tuple = ()) -> dict[str, Any]:
    """Those of a module with these findings."""
    findings, constants = Findings(served, form or Form(), formulas), [it.constants for it in formulas]
    # An object of the module's own would give each layer another key and so another graph, and keep the model alive.
    if not all(_is_lasting(it) for group in constants for it in group):
        return {"_findings": findings, "_findings_key": None}
    names = [[it if type(it) in CONSTANTS else (id(it),) for it in group] for group in constants]
    key = repr((served, findings.form, [it._replace(constants=()) for it in formulas], names))
    return {"_findings": _table.setdefault(key, findings), "_findings_key": key}


def _is_lasting(value: Any) -> bool:
    if isinstance(value, (FunctionType, BuiltinFunctionType)):
        return "<locals>" not in value.__qualname__
    return type(value) in CONSTANTS or isinstance(value, (type, ModuleType, dtype))


def findings_of(module: Examined) -> Findings:
    """For a `forward`, in place of the module's `_findings`."""
    return module._findings if (key := module._findings_key) is None else _table[key]


class Examined(nn.Module):
    #: The class that it had before it was taken over.
    _own_class: Any = None
    _findings, _findings_key = attributes().values()

    def __getstate__(self) -> dict[str, Any]:
        """With no class of ours, which `torch.load` would refuse."""
        state = {key: value for key, value in super().__getstate__().items() if key != "_findings_key"}
        return {**state, "_findings": (self._findings.served, tuple(self._findings.form))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The formulas are proved again, since the class may have changed since this was saved."""
        served, form = state.pop("_findings", (self._findings.served, ()))
        super().__setstate__(state)
        formulas: tuple = ()
        with suppress(Unproven):
            formulas = () if self._own_class is None else self._prove()
        self.__dict__.update(attributes(served, Form(*form), formulas))

    def _prove(self) -> tuple:
        return ()
