"""The DSL without its compiler, to test `replay` on a GPU machine that cannot have the 300 MB of its libraries.

`python dsl_stand_in.py FOLDER`, where the DSL is installed, writes its Python files there, with a list of the names in
its native module. With FOLDER on the path, `import cutlass` then works, and whatever would compile fails.
"""

import enum
import json
import shutil
import sys
from pathlib import Path
from types import ModuleType

NATIVE = "cutlass._mlir._mlir_libs._cutlass_ir"
_METHODS = ("__init__", "__enter__", "__exit__")


def write(folder):
    import cutlass.cute

    def describe(value):
        if isinstance(value, enum.EnumMeta):
            members = {name: it.value for name, it in value.__members__.items()}
            return ["enum", value.__module__, value.__qualname__, members, issubclass(value, int)]
        if isinstance(value, type):
            return ["class", value.__module__, value.__qualname__]
        return ["value", value] if type(value) in (int, str, bool) else ["function" if callable(value) else "object"]

    surface = {
        name: {key: describe(it) for key, it in vars(module).items() if key[:2] != "__" and type(it) is not ModuleType}
        for name, module in sorted(sys.modules.items())
        if name.startswith(NATIVE)
    }
    version = cutlass.CUDA_VERSION
    shutil.copytree(cutlass.__path__[0], folder / "cutlass", ignore=shutil.ignore_patterns("*.so", "*.pyi", "*.pyc"))
    shutil.copy(__file__, folder)
    # Libraries ask which version is installed.
    (installed := folder / f"nvidia_cutlass_dsl-{cutlass.__version__}.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Name: nvidia-cutlass-dsl\nVersion: {cutlass.__version__}\n")
    libraries = folder / "cutlass/_mlir/_mlir_libs/__init__.py"
    libraries.with_name("native.json").write_text(json.dumps([surface, f"{version.major}.{version.minor}"]))
    libraries.write_text("import dsl_stand_in\n\ndsl_stand_in.install(__file__)\n" + libraries.read_text())


def _decorates(*arguments, **keywords):
    """All that importing the DSL does with native functions is to register classes and functions."""
    return lambda decorated: decorated


class _Anything(type):
    def __getitem__(cls, item):
        return cls

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _decorates


class _Tensor:
    """What `from_dlpack` wraps, as far as FlashAttention uses it."""

    def __init__(self, capsule, narrow_strides):
        import cutlass
        import torch

        tensor = torch.from_dlpack(capsule)
        self.shape, self.stride, self.data_ptr = tuple(tensor.shape), tensor.stride(), tensor.data_ptr()
        self.dtype = {torch.bfloat16: cutlass.BFloat16, torch.float32: cutlass.Float32}[tensor.dtype]

    def mark_layout_dynamic(self, leading_dim):
        self._strides = ["1" if axis == leading_dim else "?{i64}" for axis in range(len(self.shape))]

    def cache_key(self):
        return f"gmem o ({','.join('?' * len(self.shape))}):({','.join(self._strides)})"


def install(package_file):
    surface, cuda_version = json.loads(Path(package_file).with_name("native.json").read_text())
    classes = {}

    def make(kind, *details):
        if kind in ("function", "value"):
            return details[0] if details else _decorates
        if kind == "object":
            return _Anything(kind, (), {})
        module, name, *rest = details
        if (module, name) not in classes:
            if kind == "enum":
                made = (enum.IntEnum if rest[1] else enum.Enum)(name, rest[0], module=module)
            else:
                made = _Anything(name, (), {"__module__": module, **dict.fromkeys(_METHODS, lambda *_, **__: None)})
            classes[module, name] = made
        return classes[module, name]

    for name, members in surface.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({key: make(*it) for key, it in members.items()}, __path__=[])
        parent, _, own = name.rpartition(".")
        setattr(sys.modules[parent], own, module)
    # With no `NumericCast`, the DSL converts numbers in Python.
    vars(sys.modules[f"{NATIVE}._base_dsl"]).update(get_cuda_version=lambda: cuda_version, NumericCast=None)
    sys.modules[f"{NATIVE}._cute"].DLTensorWrapper = _Tensor


if __name__ == "__main__":
    write(Path(sys.argv[1]))
