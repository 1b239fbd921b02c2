"""The numbers that the SPIR-V specification gives to what the emitter uses."""

from enum import IntEnum

from vulkite.lang.ir import BOOL, FLOAT, HALF2, INT


class Op(IntEnum):
    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeImage = 25
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    VectorExtractDynamic = 77
    VectorShuffle = 79
    CompositeConstruct = 80
    CompositeExtract = 81
    CompositeInsert = 82
    ImageFetch = 95
    Bitcast = 124
    IAdd = 128
    IMul = 132
    UDiv = 134
    UMod = 137
    Select = 169
    ULessThan = 176
    FOrdEqual = 180
    FOrdLessThan = 184
    ControlBarrier = 224
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    GroupNonUniformShuffleXor = 346
    SDot = 4450
    SUDot = 4452
    TypeCooperativeMatrix = 4456
    CooperativeMatrixLoad = 4457
    CooperativeMatrixStore = 4458
    CooperativeMatrixMulAdd = 4459


class Capability(IntEnum):
    Shader = 1
    Float16 = 9
    Int64 = 11
    Int8 = 39
    SampledBuffer = 46
    GroupNonUniform = 61
    GroupNonUniformShuffle = 65
    RoundingModeRTE = 4467
    VulkanMemoryModel = 5345
    DotProductInput4x8BitPacked = 6018
    DotProduct = 6019
    CooperativeMatrix = 6022


class Storage(IntEnum):
    UniformConstant = 0
    Input = 1
    Workgroup = 4
    Function = 7
    PushConstant = 9
    StorageBuffer = 12


class Decoration(IntEnum):
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    NonWritable = 24
    NonReadable = 25
    Binding = 33
    DescriptorSet = 34
    Offset = 35


class Extended(int):
    """An instruction of the GLSL.std.450 set."""


MAGIC = 0x07230203
VERSION_1_3, VERSION_1_6 = 0x10300, 0x10600
LOGICAL_ADDRESSING, GLSL_MEMORY_MODEL, VULKAN_MEMORY_MODEL = 0, 1, 3
COMPUTE_MODEL, LOCAL_SIZE, ROUND_TO_EVEN = 5, 17, 4462
DONT_UNROLL = 2
TEXEL_BUFFER = 5, 0, 0, 0, 1, 0  # An image's dimensions, three flags, "sampled", and no format.
WORKGROUP_SCOPE, SUBGROUP_SCOPE = 2, 3
ACQUIRE_RELEASE_SHARED, MAKE_AVAILABLE_AND_VISIBLE, NON_PRIVATE = 0x108, 0x6000, 0x20
ROW_MAJOR, ALL_MATRICES_SIGNED, PACKED_BYTES = 0, 0xF, 0
BUILTINS = {"group": 26, "thread": 29, "subgroup": 40, "lane": 41}
MATRIX_USES = {"left": 0, "right": 1, "sum": 2}

# An operation's opcode, by the type of its first operand where that matters.
OPERATIONS: dict[str, int | dict[object, int]] = {
    "add": {FLOAT: 129, INT: Op.IAdd},
    "sub": {FLOAT: 131, INT: 130},
    "mul": {FLOAT: 133, INT: Op.IMul},
    "scale": 133,
    "div": {FLOAT: 136, INT: 135},
    "neg": {FLOAT: 127, INT: 126},
    "abs": {FLOAT: Extended(4), INT: Extended(5)},
    "min": {FLOAT: Extended(37), HALF2: Extended(37), INT: Extended(39)},
    "max": {FLOAT: Extended(40), HALF2: Extended(40), INT: Extended(42)},
    "less": {FLOAT: Op.FOrdLessThan, INT: 177},
    "less_equal": {FLOAT: 188, INT: 179},
    "equal": {FLOAT: Op.FOrdEqual, INT: 170, BOOL: 164},
    "and": {INT: 199, BOOL: 167},
    "or": {INT: 197, BOOL: 166},
    "xor": {INT: 198, BOOL: 165},
    "not": {INT: 200, BOOL: 168},
    "convert": {FLOAT: 110, INT: 111},
    "unsigned_to_float": 112,
    "float_to_unsigned": 109,
    "below": Op.ULessThan,
    "unsigned_div": Op.UDiv,
    "unsigned_min": Extended(38),
    "unsigned_shift_right": 194,
    "shift_right": 195,
    "shift_left": 196,
    "insert_field": 201,
    "signed_field": 202,
    "unsigned_field": 203,
    "is_nan": 156,
    "select": Op.Select,
    "bitcast": Op.Bitcast,
    "resize_float": 115,
    "copy": 83,
    "construct": Op.CompositeConstruct,
    "round": Extended(2),
    "floor": Extended(8),
    "ceil": Extended(9),
    "exp": Extended(27),
    "log": Extended(28),
    "sqrt": Extended(31),
    "fma": Extended(50),
    "pack_halves": Extended(58),
    "unpack_halves": Extended(62),
}
