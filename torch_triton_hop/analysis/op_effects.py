"""What the analysis knows about each TTIR operation. One that is not listed may write whatever reaches it."""

import enum


class Access(enum.Enum):
    READ = "read"
    WRITE = "written"
    ESCAPE = "stored as an address"
    WAIT = "waited on"
    SIGNAL = "used as a signal"
    INDEX = "accessed at a loaded offset"
    OFFSET = "accessed at an offset that an argument goes into"


_READ, _WRITE = (Access.READ,), (Access.WRITE,)
_UPDATE = (Access.READ, Access.WRITE)

# How an operation uses the memory that its first operand points to.
MEMORY: dict[str, tuple[Access, ...]] = {
    "tt.load": _READ,
    "tt.atomic_load": _READ,
    "tt.atomic_poll": _READ,
    "tt.descriptor_load": _READ,
    "tt.descriptor_gather": _READ,
    "tt.experimental_descriptor_load": _READ,
    "tt.experimental_tensormap_fenceproxy_acquire": _READ,
    "tt.store": _WRITE,
    "tt.atomic_store": _WRITE,
    "tt.descriptor_store": _WRITE,
    "tt.descriptor_scatter": _WRITE,
    "tt.experimental_descriptor_store": _WRITE,
    "tt.experimental_tensormap_create": _WRITE,
    "tt.atomic_rmw": _UPDATE,
    "tt.atomic_cas": _UPDATE,
    "tt.descriptor_reduce": _UPDATE,
    "ttg.async_copy_global_to_local": _READ,
    "ttng.async_tma_copy_global_to_local": _READ,
    "ttng.async_tma_gather": _READ,
    "ttng.async_tma_copy_local_to_global": _WRITE,
    "ttng.async_tma_scatter": _WRITE,
    "ttng.async_tma_reduce": _UPDATE,
}

# Gluon's operations on shared memory, tensor memory and barriers, by prefix. An address that goes in there escapes.
_ON_CHIP = (
    *("ttg.local_", "ttg.memdesc_", "ttg.async_commit_group", "ttg.async_wait", "ttng.warp_group_dot"),
    *("ttng.init_barrier", "ttng.inval_barrier", "ttng.wait_barrier", "ttng.arrive_barrier", "ttng.barrier_expect"),
    *("ttng.async_tma_store_wait", "ttng.async_copy_mbarrier_arrive", "ttng.async_shared_store", "ttng.fence_"),
    *("ttng.cluster_", "ttng.clc_", "ttng.tmem_", "ttng.tc_gen5_"),
)

# Runs its first region itself, and the regions of the operation in its second on other warps.
WARP_SPECIALIZE, PARTITIONS = "ttg.warp_specialize", "ttg.warp_specialize.partitions"

# Writes a descriptor of its second operand to its first: from then on, the first stands for the second.
TENSOR_MAP_CREATE = "tt.experimental_tensormap_create"
TENSOR_MAP_USES = frozenset({"tt.experimental_descriptor_load", "tt.experimental_descriptor_store"})

# The result is the first operand, moved. An offset that was loaded from a tensor does not point into it.
DISPLACING = frozenset({"tt.addptr", "tt.advance"})

# Likewise, but the other operands are this many lists of one length, of which the first is a shape.
SHAPING = {"tt.make_tensor_ptr": 3, "tt.make_tensor_descriptor": 2}

# Take a descriptor and offsets, by prefix. Each offset is an i32, but for the tensor of rows that some take first.
DESCRIPTOR_USES = ("tt.descriptor_", "ttng.async_tma_")
TAKING_ROWS = ("_gather", "_scatter")  # by suffix

# The results hold the operands' values unchanged, in another shape or type.
REARRANGING = frozenset(
    {
        "arith.bitcast",
        "builtin.unrealized_conversion_cast",
        "gluon.set_auto_layout",
        "tt.bitcast",
        "tt.broadcast",
        "tt.cat",
        "tt.expand_dims",
        "tt.int_to_ptr",
        "tt.join",
        "tt.ptr_to_int",
        "tt.reinterpret_tensor_descriptor",
        "tt.reshape",
        "tt.splat",
        "tt.split",
        "tt.trans",
        "tt.unsplat",
        "ttg.convert_layout",
        "ttng.reinterpret_tensor_descriptor",
        "ub.poison",
    }
)

# Combine elements with a region of their own.
COMBINING = frozenset({"tt.reduce", "tt.scan", "tt.map_elementwise"})

# Code that the analysis cannot see into, and that declares whether it is pure.
ASSEMBLY = frozenset({"tt.elementwise_inline_asm", "ttg.inline_asm"})
OPAQUE = ASSEMBLY | {"tt.extern_elementwise"}

# Have an effect that the user can see, outside of any tensor.
REPORTING = frozenset({"tt.assert", "tt.print"})

# The operation that owns the region deals with these.
TERMINATORS = frozenset(
    {
        *("scf.condition", "scf.yield", "tt.map_elementwise.return", "tt.reduce.return", "tt.return", "tt.scan.return"),
        *("ttg.warp_return", "ttg.warp_yield"),
    }
)

_HARMLESS = frozenset(
    {
        "gpu.barrier",
        "llvm.intr.assume",
        "tt.approx_divf",
        "tt.clampf",
        "tt.dot",
        "tt.dot_scaled",
        "tt.fp_to_fp",
        "tt.gather",
        "tt.get_num_programs",
        "tt.get_program_id",
        "tt.grid_dependency_launch_dependents",
        "tt.grid_dependency_wait",
        "tt.histogram",
        "tt.make_range",
        "tt.mulhiui",
        "tt.precise_divf",
        "tt.precise_sqrt",
        "ttg.barrier",
        "ttg.fp4_to_fp",
        "ttg.local_barrier",
        "ttg.warp_id",
        "ttng.packed_arith",
    }
)


def stays_on_chip(name: str) -> bool:
    return name.startswith(_ON_CHIP)


def touches_no_memory(name: str) -> bool:
    return name in _HARMLESS or name in REPORTING or name.startswith(("arith.", "math."))
