"""From the IR to SPIR-V 1.3, or 1.6 for a kernel with cooperative matrices."""

import math

from vulkite import hardware
from vulkite.lang import spirv_codes as codes
from vulkite.lang.ir import BOOL, INT, Block, Instruction, MatrixType, Memory, Trace, Type, Vector
from vulkite.lang.spirv_codes import Capability, Decoration, Op, Storage
from vulkite.lang.spirv_module import Module, text
from vulkite.program.float_controls import keeping_nan


def emit_spirv(trace: Trace, memories: list[Memory], uses_matrices: bool) -> bytes:
    """Buffers take bindings in the order of `memories`."""
    spirv, used = keeping_nan(_Emitter(trace, memories, uses_matrices).finish(), trace.available)
    trace.features |= used
    return spirv


def _element(memory: Memory) -> Type:
    if memory.in_pairs:
        return Vector("i64", 2)
    return INT if memory.width == 1 else Vector(INT, memory.width)


class _Emitter(Module):
    def __init__(self, trace: Trace, memories: list[Memory], uses_matrices: bool) -> None:
        super().__init__()
        self.trace, self.uses_matrices = trace, uses_matrices
        self.glsl = self.new_id()
        self.ids: dict[Instruction, int] = {}
        self.parameters = 0
        self.memories = {m: self._declare_shared(m) for m in memories if m.shared_words}
        for binding, memory in enumerate(m for m in memories if not m.shared_words):
            self.memories[memory] = self._declare_buffer(memory, binding)

    def finish(self) -> bytes:
        self._block(self.trace.root)
        main, model, version = self.new_id(), codes.GLSL_MEMORY_MODEL, codes.VERSION_1_3
        interface = [v for v, storage in self.variables.items() if storage == Storage.Input]
        if self.uses_matrices:
            model, version = codes.VULKAN_MEMORY_MODEL, codes.VERSION_1_6
            interface = list(self.variables)
            self.capabilities |= {Capability.CooperativeMatrix, Capability.VulkanMemoryModel}
            self.extensions.add("SPV_KHR_cooperative_matrix")
        self.preamble.add(Op.ExtInstImport, self.glsl, *text("GLSL.std.450"))
        self.preamble.add(Op.MemoryModel, codes.LOGICAL_ADDRESSING, model)
        self.preamble.add(Op.EntryPoint, codes.COMPUTE_MODEL, main, *text("main"), *interface)
        self.preamble.add(Op.ExecutionMode, main, codes.LOCAL_SIZE, self.trace.threads, 1, 1)
        # One rounding mode serves every width, which suits any `roundingModeIndependence`.
        for feature, bits in ((hardware.FP16, 16), (hardware.ROUNDS_TO_EVEN, 32)):
            if feature in self.trace.features:
                self.capabilities.add(Capability.RoundingModeRTE)
                self.extensions.add("SPV_KHR_float_controls")
                self.preamble.add(Op.ExecutionMode, main, codes.ROUND_TO_EVEN, bits)
        return self.assemble(version, main)

    def _declare_shared(self, memory: Memory) -> int:
        length = self.constant(memory.shared_words // memory.width)
        array = self.declare_type(Op.TypeArray, self.type(_element(memory)), length)
        return self.variable(Storage.Workgroup, array)

    def _declare_buffer(self, memory: Memory, binding: int) -> int:
        variable = self._declare_texels() if memory.as_texels else self._declare_storage(memory)
        self.decorations.add(Op.Decorate, variable, Decoration.DescriptorSet, 0)
        self.decorations.add(Op.Decorate, variable, Decoration.Binding, binding)
        return variable

    def _declare_texels(self) -> int:
        self.capabilities.add(Capability.SampledBuffer)
        return self.variable(Storage.UniformConstant, self._texel_buffer_type())

    def _texel_buffer_type(self) -> int:
        return self.declare_type(Op.TypeImage, self.type(INT), *codes.TEXEL_BUFFER)

    def _declare_storage(self, memory: Memory) -> int:
        element, array = self.type(_element(memory)), self.new_id()
        self.globals.add(Op.TypeRuntimeArray, array, element)
        self.decorations.add(Op.Decorate, array, Decoration.ArrayStride, 4 * memory.width)
        struct = self._declare_block([array])
        access = Decoration.NonReadable if memory.written else Decoration.NonWritable
        self.decorations.add(Op.MemberDecorate, struct, 0, access)
        return self.variable(Storage.StorageBuffer, struct)

    def _declare_block(self, members: list[int]) -> int:
        struct = self.declare_type(Op.TypeStruct, *members)
        self.decorations.add(Op.Decorate, struct, Decoration.Block)
        for member in range(len(members)):
            self.decorations.add(Op.MemberDecorate, struct, member, Decoration.Offset, 4 * member)
        return struct

    def _block(self, block: Block) -> None:
        for item in block.body:
            args = [self.ids[arg] for arg in item.args]
            self.ids[item] = getattr(self, f"_{item.op}", self._operation)(item, *args)

    def _operation(self, item: Instruction, *args: int) -> int:
        entry = codes.OPERATIONS[item.op]
        opcode = entry[item.args[0].type] if isinstance(entry, dict) else entry
        if isinstance(opcode, codes.Extended):
            return self.result(Op.ExtInst, self.type(item.type), self.glsl, opcode, *args)
        return self.result(opcode, self.type(item.type), *args)

    def _constant(self, item: Instruction) -> int:
        return self.constant(item.detail, item.type)

    def _extract(self, item: Instruction, vector: int) -> int:
        return self.result(Op.CompositeExtract, self.type(item.type), vector, item.detail)

    def _swizzle(self, item: Instruction, vector: int) -> int:
        return self.result(Op.VectorShuffle, self.type(item.type), vector, vector, *item.detail)

    def _log(self, item: Instruction, x: int) -> int:
        """SPIR-V leaves it undefined from zero down, and SwiftShader gives finite values there."""
        type, test = self.type(item.type), self.type(BOOL)
        zero, lowest, nan = (
            self.constant(number, item.type) for number in (0, -math.inf, math.nan)
        )
        is_zero = self.result(Op.FOrdEqual, test, x, zero)
        is_positive = self.result(Op.FOrdLessThan, test, zero, x)
        inside = self._operation(item, x)
        outside = self.result(Op.Select, type, is_zero, lowest, nan)
        return self.result(Op.Select, type, is_positive, inside, outside)

    def _signed_dot(self, item: Instruction, *words: int, opcode: Op = Op.SDot) -> int:
        self.capabilities |= {Capability.DotProduct, Capability.DotProductInput4x8BitPacked}
        self.extensions.add("SPV_KHR_integer_dot_product")
        return self.result(opcode, self.type(INT), *words, codes.PACKED_BYTES)

    def _mixed_dot(self, item: Instruction, *words: int) -> int:
        return self._signed_dot(item, *words, opcode=Op.SUDot)

    # Inputs

    def _builtin(self, item: Instruction) -> int:
        type = self.type(Vector(INT, 3) if item.detail == "group" else INT)
        variable = self.variable(Storage.Input, type)
        self.decorations.add(Op.Decorate, variable, Decoration.BuiltIn, codes.BUILTINS[item.detail])
        if item.detail in ("subgroup", "lane"):
            self.capabilities.add(Capability.GroupNonUniform)
        value = self.result(Op.Load, type, variable)
        if item.detail == "group":
            return self.result(Op.CompositeExtract, self.type(INT), value, 0)
        return value

    def _parameter(self, item: Instruction) -> int:
        word = self.type(INT)
        if not self.parameters:
            struct = self._declare_block([word] * (1 + len(self.trace.parameters)))
            self.parameters = self.variable(Storage.PushConstant, struct)
        pointer = self.pointer(Storage.PushConstant, word)
        member = self.result(Op.AccessChain, pointer, self.parameters, self.constant(item.detail))
        return self.result(Op.Load, word, member)

    # Memory

    def _address(self, memory: Memory, type: Type, *indices: int) -> int:
        storage = Storage.Workgroup if memory.shared_words else Storage.StorageBuffer
        path = indices if memory.shared_words else (self.constant(0), *indices)
        pointer = self.pointer(storage, self.type(type))
        return self.result(Op.AccessChain, pointer, self.memories[memory], *path)

    def _access(self, memory: Memory) -> list[int]:
        # In Vulkan's memory model, a barrier orders only accesses that are marked as shared.
        return [codes.NON_PRIVATE] if self.uses_matrices and memory.shared_words else []

    def _load(self, item: Instruction, index: int) -> int:
        memory, type, word = item.detail, self.type(item.type), self.type(INT)
        if memory.in_pairs:
            address = self._address(memory, element := _element(memory), index)
            return self.result(Op.Bitcast, type, self.result(Op.Load, self.type(element), address))
        if item.type == _element(memory) and memory.as_texels:
            texel = self._texel(memory, index)
            if item.type == INT:
                return self.result(Op.CompositeExtract, type, texel, 0)
            return self.result(Op.VectorShuffle, type, texel, texel, *range(memory.width))
        if item.type == _element(memory):
            address = self._address(memory, item.type, index)
            return self.result(Op.Load, type, address, *self._access(memory))
        # A binding has one element type, so a narrower load picks components.
        width = item.type.length if isinstance(item.type, Vector) else 1
        first = self.result(Op.IMul, word, index, self.constant(width))
        vector = self.result(Op.UDiv, word, first, self.constant(memory.width))
        lane = self.result(Op.UMod, word, first, self.constant(memory.width))
        lanes = [self.result(Op.IAdd, word, lane, self.constant(i)) for i in range(width)]
        if memory.as_texels:
            texel = self._texel(memory, vector)
            parts = [self.result(Op.VectorExtractDynamic, word, texel, i) for i in lanes]
        else:
            parts = [
                self.result(Op.Load, word, self._address(memory, INT, vector, i)) for i in lanes
            ]
        return parts[0] if width == 1 else self.result(Op.CompositeConstruct, type, *parts)

    def _texel(self, memory: Memory, index: int) -> int:
        image = self.result(Op.Load, self._texel_buffer_type(), self.memories[memory])
        return self.result(Op.ImageFetch, self.type(Vector(INT, 4)), image, index)

    def _store(self, item: Instruction, index: int, value: int) -> None:
        address = self._address(item.detail, item.args[1].type, index)
        self.code.add(Op.Store, address, value, *self._access(item.detail))

    def _variable(self, item: Instruction) -> int:
        return self.variable(Storage.Function, self.type(item.type))

    def _get(self, item: Instruction, variable: int) -> int:
        return self.result(Op.Load, self.type(item.type), variable)

    def _set(self, item: Instruction, variable: int, value: int) -> None:
        self.code.add(Op.Store, variable, value)

    # Control flow, in the shapes that glslang writes and drivers are tested on

    def _barrier(self, item: Instruction) -> None:
        semantics = codes.ACQUIRE_RELEASE_SHARED
        if self.uses_matrices:
            semantics |= codes.MAKE_AVAILABLE_AND_VISIBLE
        scope = self.constant(codes.WORKGROUP_SCOPE)
        self.code.add(Op.ControlBarrier, scope, scope, self.constant(semantics))

    def _continue_at(self, label: int) -> None:
        self.code.add(Op.Branch, label)
        self.code.add(Op.Label, label)

    def _branch(self, condition: int, body: Block, otherwise: int) -> None:
        start = self.new_id()
        self.code.add(Op.BranchConditional, condition, start, otherwise)
        self.code.add(Op.Label, start)
        self._block(body)

    def _if(self, item: Instruction, condition: int) -> None:
        end = self.new_id()
        self.code.add(Op.SelectionMerge, end, 0)
        self._branch(condition, item.detail, end)
        self._continue_at(end)

    def _loop(self, item: Instruction, counter: int, limit: int, kept: int) -> None:
        header, test, again, end = (self.new_id() for _ in range(4))
        self._continue_at(header)
        self.code.add(Op.LoopMerge, end, again, codes.DONT_UNROLL if item.args[2].detail else 0)
        self._continue_at(test)
        count = self.result(Op.Load, self.type(INT), counter)
        self._branch(self.result(Op.ULessThan, self.type(BOOL), count, limit), item.detail, end)
        self._continue_at(again)
        self.code.add(Op.Branch, header)
        self.code.add(Op.Label, end)

    # Cooperative matrices

    def _shuffle(self, item: Instruction, *args: int) -> int:
        self.capabilities.add(Capability.GroupNonUniformShuffle)
        scope = self.constant(codes.SUBGROUP_SCOPE)
        return self.result(Op.GroupNonUniformShuffleXor, self.type(item.type), scope, *args)

    def _matrix_zeros(self, item: Instruction) -> int:
        assert isinstance(item.type, MatrixType)
        zero = self.constant(0, item.type.element)
        return self.declare_constant(Op.ConstantComposite, item.type, zero)

    def _matrix_of_words(self, item: Instruction, *words: int) -> int:
        assert isinstance(item.type, MatrixType)
        element, matrix, count = item.type.element, self._matrix_zeros(item), item.detail
        for number, word in enumerate(words):
            cast = self.result(
                Op.Bitcast, self.type(Vector(element, count) if count > 1 else element), word
            )
            for i in range(count):
                part = (
                    self.result(Op.CompositeExtract, self.type(element), cast, i)
                    if count > 1
                    else cast
                )
                matrix = self.result(
                    Op.CompositeInsert, self.type(item.type), part, matrix, number * count + i
                )
        return matrix

    def _matrix_load(self, item: Instruction, index: int, stride: int, layout: int) -> int:
        address = self._address(item.detail, _element(item.detail), index)
        operands = address, layout, stride, codes.NON_PRIVATE
        return self.result(Op.CooperativeMatrixLoad, self.type(item.type), *operands)

    def _matrix_store(self, item: Instruction, index: int, stride: int, matrix: int) -> None:
        address = self._address(item.detail, _element(item.detail), index)
        layout = self.constant(codes.ROW_MAJOR)
        self.code.add(Op.CooperativeMatrixStore, address, matrix, layout, stride, codes.NON_PRIVATE)

    def _matrix_multiply_add(self, item: Instruction, *matrices: int) -> int:
        assert isinstance(item.type, MatrixType)
        signs = [codes.ALL_MATRICES_SIGNED] if item.type.element == "s32" else []
        return self.result(Op.CooperativeMatrixMulAdd, self.type(item.type), *matrices, *signs)
