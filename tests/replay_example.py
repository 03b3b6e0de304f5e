"""`python replay_example.py ARTIFACTS EXAMPLE`: replays each workload of a folder on the stand-in for the driver.

With a script as its one argument, it runs that in the same way.
"""

import importlib
import runpy
import sys

import pytest
import torch
from cutlass import cute

import cubinery
from cubinery._replay.launch import launched
from cubinery_aot.capture import machine
from stand_in import MULTIPROCESSORS, Driver, disguise_torch

with pytest.MonkeyPatch.context() as patch, machine._RealBodies():
    patch.setenv("CUTE_DSL_ARCH", "sm_90a")
    patch.setattr(type(cute.compile), "_compile", None)
    Driver().install(patch)
    disguise_torch(patch)
    is_cuda = torch.Tensor.is_cuda
    machine._answer_questions("sm_90a", MULTIPROCESSORS)
    torch.Tensor.is_cuda, machine.HardwareInfo.device_id = is_cuda, 0

    if len(sys.argv) == 2:
        runpy.run_path(sys.argv[1])
        sys.exit()
    patch.syspath_prepend(sys.argv[2])
    library = cubinery.load(sys.argv[1])
    library.replay()
    for kernel in library.indexes[0].kernels:
        module, _, name = kernel.variant.function.partition(":")
        getattr(importlib.import_module(module), name)(torch.device("cpu"), **kernel.variant.params)
        assert kernel.name in launched
    print(len(launched))
