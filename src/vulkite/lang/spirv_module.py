"""A SPIR-V module under construction: ids, types, constants and the binary encoding."""

import struct

import numpy as np

from vulkite.lang import spirv_codes as codes
from vulkite.lang.ir import BOOL, FLOAT, INT, VOID, MatrixType, Type, Vector
from vulkite.lang.spirv_codes import Capability, Op, Storage

_SCALARS: dict[str, tuple[int, ...]] = {
    VOID: (Op.TypeVoid,),
    BOOL: (Op.TypeBool,),
    FLOAT: (Op.TypeFloat, 32),
    INT: (Op.TypeInt, 32, 0),  # Opcodes, not types, tell signed from unsigned.
    "f16": (Op.TypeFloat, 16),
    "s8": (Op.TypeInt, 8, 1),
    "s32": (Op.TypeInt, 32, 1),
    "i64": (Op.TypeInt, 64, 0),
}
_CAPABILITIES = {"f16": Capability.Float16, "s8": Capability.Int8, "i64": Capability.Int64}


class Section(list[int]):
    def add(self, opcode: int, *operands: int) -> None:
        self += ((len(operands) + 1) << 16 | opcode, *operands)


def text(string: str) -> list[int]:
    data = string.encode() + bytes(4 - len(string) % 4)
    return list(struct.unpack(f"<{len(data) // 4}I", data))


class Module:
    def __init__(self) -> None:
        self.capabilities = {Capability.Shader}
        self.extensions: set[str] = set()
        self.preamble, self.decorations, self.globals = Section(), Section(), Section()
        self.locals, self.code = Section(), Section()
        self.variables: dict[int, Storage] = {}
        self._last_id = 0
        self._declared: dict[object, int] = {}

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def declare_type(self, opcode: int, *operands: int) -> int:
        if (key := (opcode, operands)) not in self._declared:
            self._declared[key] = self.new_id()
            self.globals.add(opcode, self._declared[key], *operands)
        return self._declared[key]

    def declare_constant(self, opcode: int, type: Type, *operands: int) -> int:
        if (key := (opcode, type, operands)) not in self._declared:
            self._declared[key] = self.new_id()
            self.globals.add(opcode, self.type(type), self._declared[key], *operands)
        return self._declared[key]

    def type(self, type: Type) -> int:
        if type not in self._declared:
            self._declared[type] = self.declare_type(*self._describe(type))
        return self._declared[type]

    def _describe(self, type: Type) -> tuple[int, ...]:
        if isinstance(type, Vector):
            return Op.TypeVector, self.type(type.element), type.length
        if isinstance(type, MatrixType):
            numbers = codes.SUBGROUP_SCOPE, type.rows, type.columns, codes.MATRIX_USES[type.use]
            return Op.TypeCooperativeMatrix, self.type(type.element), *map(self.constant, numbers)
        if type in _CAPABILITIES:
            self.capabilities.add(_CAPABILITIES[type])
        return _SCALARS[type]

    def pointer(self, storage: Storage, pointee: int) -> int:
        return self.declare_type(Op.TypePointer, storage, pointee)

    def constant(self, number: float, type: Type = INT) -> int:
        if type == BOOL:
            return self.declare_constant(Op.ConstantTrue if number else Op.ConstantFalse, type)
        if type == FLOAT:
            with np.errstate(over="ignore"):
                number = int(np.float32(number).view(np.uint32))
        return self.declare_constant(Op.Constant, type, int(number) & 0xFFFFFFFF)

    def variable(self, storage: Storage, pointee: int) -> int:
        pointer, variable = self.pointer(storage, pointee), self.new_id()
        if storage == Storage.Function:
            self.locals.add(Op.Variable, pointer, variable, storage)
        else:
            self.globals.add(Op.Variable, pointer, variable, storage)
            self.variables[variable] = storage
        return variable

    def result(self, opcode: int, type: int, *operands: int) -> int:
        result = self.new_id()
        self.code.add(opcode, type, result, *operands)
        return result

    def assemble(self, version: int, main: int) -> bytes:
        """The binary, with `locals` and `code` as the body of the function `main`."""
        head, function = Section(), Section()
        signature = self.declare_type(Op.TypeFunction, self.type(VOID))
        function.add(Op.Function, self.type(VOID), main, 0, signature)
        function.add(Op.Label, self.new_id())
        function += self.locals + self.code
        function.add(Op.Return)
        function.add(Op.FunctionEnd)
        head += codes.MAGIC, version, 0, self._last_id + 1, 0
        for capability in sorted(self.capabilities):
            head.add(Op.Capability, capability)
        for extension in sorted(self.extensions):
            head.add(Op.Extension, *text(extension))
        words = head + self.preamble + self.decorations + self.globals + function
        return struct.pack(f"<{len(words)}I", *words)
