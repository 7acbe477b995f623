"""A block's last dimension, of any element type, as its 32-bit words in memory, and back."""

import triton
import triton.language as tl


@triton.constexpr_function
def _unsigned(bits: int) -> tl.dtype:
    return tl.dtype(f"uint{bits}")


@triton.constexpr_function
def _paired(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // 2, 2)


@triton.jit
def in_pairs(block: tl.tensor) -> tl.tensor:
    """With a new last dimension, of two neighbours."""
    return tl.reshape(block, _paired(block.shape))


@triton.jit
def _merge_neighbours(block: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = block.dtype.primitive_bitwidth
    low, high = tl.split(in_pairs(block))
    return low.to(_unsigned(2 * BITS)) | (high.to(_unsigned(2 * BITS)) << BITS)


@triton.jit
def _split_in_halves(block: tl.tensor) -> tl.tensor:
    HALF: tl.constexpr = block.dtype.primitive_bitwidth // 2
    return tl.interleave(block.to(_unsigned(HALF)), (block >> HALF).to(_unsigned(HALF)))


@triton.jit
def _regroup(block: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    block = block.to(_unsigned(block.dtype.primitive_bitwidth), bitcast=True)
    for _ in tl.static_range(2):
        if block.dtype.primitive_bitwidth < DTYPE.primitive_bitwidth:
            block = _merge_neighbours(block)
        elif block.dtype.primitive_bitwidth > DTYPE.primitive_bitwidth:
            block = _split_in_halves(block)
    return block.to(DTYPE, bitcast=True)


@triton.jit
def to_words(block: tl.tensor) -> tl.tensor:
    return _regroup(block, tl.uint32)


@triton.jit
def from_words(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _regroup(words, DTYPE)
