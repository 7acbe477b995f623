"""Compile-time constants that can sit in a kernel's named tuples.

Assigning or returning a tuple makes tensors of its `constexpr` fields. A `Constant` is a Triton
value with no run-time part, so it passes through as it is.
"""

from dataclasses import dataclass

from triton.language.core import base_type, base_value


class Constant(base_value):  # type: ignore[misc]
    """Its `repr` must tell it from every other value of its class."""

    @property
    def type(self) -> "_ConstantType":
        return _ConstantType(self)

    def _flatten_ir(self, handles: list[object]) -> None:
        pass

    def _set_name(self, builder: object, name: str) -> None:
        pass


@dataclass(frozen=True)
class _ConstantType(base_type):  # type: ignore[misc]
    value: Constant

    def mangle(self) -> str:
        return repr(self.value)

    def _flatten_ir_types(self, builder: object, out: list[object]) -> None:
        pass

    def _unflatten_ir(self, handles: list[object], cursor: int) -> tuple[Constant, int]:
        return self.value, cursor
