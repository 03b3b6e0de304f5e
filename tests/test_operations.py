"""What is derived from the operations' records, or written beside them, agrees with them."""

import inspect
import json
import re
from pathlib import Path

import pytest

from cubinery import Library
from cubinery._spec.operations import OPERATIONS


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_public_signature_has_its_records_arguments_and_defaults(name):
    operation, (_, *parameters) = OPERATIONS[name], inspect.signature(getattr(Library, name)).parameters.values()
    assert tuple(it.name for it in parameters if it.kind is not it.KEYWORD_ONLY) == operation.positional
    defaults = dict.fromkeys(operation.keywords - set(operation.positional))
    defaults |= {**operation.options, **{it.name: it.default for it in operation.scalars}}
    del defaults["packing"]  # A `PackedWeight` passes it.
    assert {it.name: it.default for it in parameters if it.kind is it.KEYWORD_ONLY} == defaults


def test_the_operators_take_the_calls_that_programs_of_the_first_release_hold():
    torch = pytest.importorskip("torch")
    import cubinery.torch  # noqa: F401

    released = json.loads((Path(__file__).parent / "fixtures/operators.json").read_bytes())
    assert len(released) == 10
    for name, schema in released.items():
        now = str(getattr(torch.ops.cubinery, name).default._schema)
        # The letters only tell the written tensors apart.
        new, old = (torch._C.parse_schema(re.sub(r"\(\w!\)", "(a!)", it)) for it in (now, schema))
        assert new.is_backward_compatible_with(old), now
