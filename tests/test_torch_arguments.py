"""What the functions of `cubinery.torch` have in common, outside any trace."""

import pytest

torch = pytest.importorskip("torch")

from cubinery import ArgumentError  # noqa: E402
from cubinery.torch import PackedWeight, convert, linear_cross_entropy, moe  # noqa: E402
from four_bit_support import int4  # noqa: E402
from moe_support import inputs  # noqa: E402

CALLS = {
    "moe": lambda **options: moe(**inputs(), **options),
    "loss": lambda **options: linear_cross_entropy(*torch.ones(2, 8, 8).bfloat16(), torch.arange(8), **options),
    "convert": lambda **options: convert(torch.nn.Linear(8, 8), **options),
    "pack": lambda **options: PackedWeight.from_codes(*int4(8, 64, group=32), **options),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_folder_in_place_of_a_library_is_refused(name):
    with pytest.raises(ArgumentError, match=r"library is 'artifacts'.*cubinery\.load"):
        CALLS[name](library="artifacts")


@pytest.mark.parametrize("name", ["moe", "loss"])
def test_an_input_on_the_cpu_is_called_by_its_name(name):
    with pytest.raises(ArgumentError, match="x is on cpu"):
        CALLS[name]()
