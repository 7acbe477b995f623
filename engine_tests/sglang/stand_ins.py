"""What SGLang needs to run without a GPU, from its CUDA wheel."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

import torch


class Absent(ModuleType):
    """A compiled package that SGLang's layers import. It cannot load here, and nothing calls it."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock(
            name=name, side_effect=AssertionError(f"{self.__name__}.{name} was called")
        )


class AbsentKernels:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self) if name.split(".")[0] == "sgl_kernel" else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def install():
    if torch.cuda.device_count():
        return
    sys.meta_path.insert(0, AbsentKernels())
    # It describes torchvision's compiled operators, which do not load into PyTorch's CPU build.
    sys.modules["torchvision._meta_registrations"] = ModuleType("_meta_registrations")
