"""A program's threads as *teams*, one for each rank.

A thread that dealt with every rank in turn would spend longer on their addresses and sizes than
a packet spends on its way. In a team it has only one of each.

Teams hold their blocks as a tuple of *steps*. A step is `[teams, n]`, with 8 bytes for each thread.
"""

import triton
import triton.language as tl

from symfuse.runtime.device.link import Frame
from symfuse.runtime.device.words import from_words, to_words


@triton.constexpr_function
def covering(count: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << max(count - 1, 0).bit_length()


@triton.jit
def team_ranks(frame: Frame) -> tl.tensor:
    """A column of each team's rank. Teams beyond the last rank repeat this rank's own work."""
    team = tl.arange(0, covering(len(frame.heaps)))[:, None]
    return tl.where(team < len(frame.heaps), team, frame.rank.to(tl.int32))


@triton.jit
def step_index(frame: Frame, DTYPE: tl.constexpr) -> tl.tensor:
    """A row that numbers the elements of one step."""
    EACH: tl.constexpr = 64 // DTYPE.primitive_bitwidth
    TEAM: tl.constexpr = frame.program.threads // covering(len(frame.heaps))
    return tl.max_contiguous(tl.arange(0, TEAM * EACH), EACH)[None, :]


@triton.jit
def load_steps(frame: Frame, starts: tl.tensor, counts: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """For each team, a block of `SIZE` in which its count of elements exist. The rest are zero."""
    index = step_index(frame, starts.dtype.element_ty)
    steps: tl.tuple = ()
    for done in tl.static_range(0, SIZE, index.shape[1]):
        steps += (tl.load(starts + index + done, index < counts - done, 0),)
    return steps


@triton.jit
def store_steps(frame: Frame, starts: tl.tensor, counts: tl.tensor, steps: tl.tuple) -> None:
    index = step_index(frame, starts.dtype.element_ty)
    for i in tl.static_range(len(steps)):
        done = i * index.shape[1]
        tl.store(starts + index + done, steps[i], index < counts - done)


@triton.jit
def to_all_teams(frame: Frame, block: tl.tensor) -> tl.tuple:
    """Give every team the 1-D `block`, repeated if it is less than a step."""
    words = to_words(block)
    STEP: tl.constexpr = step_index(frame, tl.uint32).shape[1]
    if words.shape[0] < STEP:
        words = tl.ravel(tl.broadcast_to(words[None, :], (STEP // words.shape[0], words.shape[0])))
    rows = tl.broadcast_to(words[None, :], (covering(len(frame.heaps)), words.shape[0]))
    return [from_words(step, block.dtype) for step in _cut(rows, words.shape[0] // STEP)]


@triton.jit
def to_teams(frame: Frame, blocks: tl.tuple) -> tl.tuple:
    """Give rank `p`'s team the 1-D `blocks[p]`."""
    columns = [to_words(block)[:, None] for block in blocks]
    rows = tl.trans(_joined(columns, 0, covering(len(blocks))))
    STEPS: tl.constexpr = rows.shape[1] // step_index(frame, tl.uint32).shape[1]
    return [from_words(step, blocks[0].dtype) for step in _cut(rows, STEPS)]


@triton.jit
def from_teams(frame: Frame, steps: tl.tuple) -> tl.tuple:
    """Each rank's 1-D block, spread over all threads."""
    rows = _joined([to_words(step) for step in steps], 0, len(steps))
    columns = _cut(tl.trans(rows), rows.shape[0])
    blocks: tl.tuple = ()
    for rank in tl.static_range(len(frame.heaps)):
        blocks += (from_words(tl.ravel(columns[rank]), steps[0].dtype),)
    return blocks


@triton.jit
def end_to_end(steps: tl.tuple) -> tl.tensor:
    """The teams' blocks one after another, spread over all threads."""
    rows = _joined([to_words(step) for step in steps], 0, len(steps))
    return from_words(tl.ravel(rows), steps[0].dtype)


@triton.jit
def among_teams(frame: Frame, block: tl.tensor) -> tl.tuple:
    """The reverse of `end_to_end`: each team gets an equal share of the 1-D `block`."""
    TEAMS: tl.constexpr = covering(len(frame.heaps))
    words = to_words(block)
    rows = tl.reshape(words, (TEAMS, words.shape[0] // TEAMS))
    STEPS: tl.constexpr = rows.shape[1] // step_index(frame, tl.uint32).shape[1]
    return [from_words(step, block.dtype) for step in _cut(rows, STEPS)]


@triton.jit
def _joined(parts: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`COUNT` matrices side by side, going round `parts` from `FIRST` on."""
    if COUNT == 1:
        return parts[FIRST % len(parts)]
    else:
        left = _joined(parts, FIRST, COUNT // 2)
        right = _joined(parts, FIRST + COUNT // 2, COUNT // 2)
        halves = tl.permute(tl.join(left, right), (0, 2, 1))
        return tl.reshape(halves, (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _cut(matrix: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The reverse of `_joined`."""
    if COUNT == 1:
        return (matrix,)
    else:
        halves = tl.reshape(matrix, (matrix.shape[0], 2, matrix.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        return _cut(left, COUNT // 2) + _cut(right, COUNT // 2)
