"""The driver's own account of each kernel's parameters."""

import pytest

from cubinery._device import driver
from cubinery._launch.kernel import Kernel

pytestmark = pytest.mark.gpu


def test_each_plan_places_its_parameters_where_the_driver_does(lib):
    for index in lib.indexes:
        for entry in index.kernels:
            kernel = Kernel(index, entry, driver.device(0))
            for step in kernel.artifact.plan.steps:
                function = kernel.functions[step.kernel]
                found = [tuple(driver.call("cuFuncGetParamInfo", function, i)) for i in range(len(step.param_sizes))]
                assert found == list(zip(step.param_offsets, step.param_sizes, strict=True)), entry.name
