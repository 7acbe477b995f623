"""Rows of random data with their right answers, and the memory that they are dealt into.

Every operation in the soak works row by row. So plain PyTorch finds the answers once, for a deck
of rows, and after that filling or checking thousands of calls is one lookup in that deck.
"""

import torch

HIDDEN = 2048  # Wide enough for two programs to share a row of the norm.
EPS = 1e-6
DECK_ROWS = 1021
"""Rows are dealt in a cycle, so those of neighbouring calls always differ."""

# A table has a suit of `DECK_ROWS` rows for each thing that a row can become.
BLANK, RESIDUAL, SUM, NEW_RESIDUAL, NORMED, INPUTS = range(6)
"""The suits of `Deck.floats`. Rank `r`'s input is `INPUTS + r`."""
QUANTISED = 1
"""The suit of `Deck.values` and `Deck.scales` that is not blank."""


class Deck:
    """The same on every rank. It shares no code with the kernels."""

    def __init__(self, world_size: int, device: torch.device, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)  # On the CPU, in case the GPUs differ.

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).to(device).bfloat16()

        self.weight, residual = draw(HIDDEN), draw(DECK_ROWS, HIDDEN)
        inputs = [draw(DECK_ROWS, HIDDEN) for _ in range(world_size)]
        total = sum((x.float() for x in inputs[1:]), inputs[0].float()).bfloat16()
        new_residual = (total.float() + residual.float()).bfloat16()
        normed = _rmsnorm(new_residual.float(), self.weight.float()).bfloat16()
        scales = _divide(normed.float().abs().amax(1, keepdim=True), 127)
        values = _divide(normed.float(), scales).round().to(torch.int8)

        self.floats = _table(residual, total, new_residual, normed, *inputs)
        self.values, self.scales = _table(values), _table(scales)


def _table(*suits: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.zeros_like(suits[0]), *suits])


def _divide(numerator: torch.Tensor, denominator: torch.Tensor | int) -> torch.Tensor:
    """Correctly rounded, which PyTorch's fp32 division is not on every device."""
    return (numerator.double() / denominator).float()


def _rmsnorm(h: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    squares = h * h
    while squares.shape[1] > 1:
        squares = squares[:, 0::2] + squares[:, 1::2]
    rms = (_divide(squares, HIDDEN) + EPS).double().sqrt().float()
    return h * _divide(torch.ones_like(rms), rms) * weight


Cards = list[tuple[int, int]]
"""The suit and the place in the deck of each row of a tensor."""


def cards(suit: int, first: int, count: int) -> Cards:
    return [(suit, first + row) for row in range(count)]


class Arena:
    """The tensors of one type that a sequence of calls takes, end to end."""

    def __init__(self, table: torch.Tensor) -> None:
        self._table = table
        self._before: Cards = []
        self._after: Cards = []
        self._calls: list[int] = []

    def reserve(self, call: int, before: Cards | None, after: Cards) -> slice:
        """Rows that hold `before`, or are blank, and must hold `after` once `call` is done."""
        start = len(self._calls)
        # A tensor that starts off a 16-byte boundary would cost another kernel.
        padding = cards(BLANK, 0, -len(after) % 4 if self._table[:1].nbytes % 16 else 0)
        self._before += (before or cards(BLANK, 0, len(after))) + padding
        self._after += after + padding
        self._calls += [call] * (len(after) + len(padding))
        return slice(start, start + len(after))

    def allocate(self) -> None:
        """After the last `reserve`."""
        self.rows = self._table.new_empty(len(self._calls), self._table.shape[1])
        self._indices = [
            torch.tensor(indices, dtype=torch.int64, device=self._table.device)
            for indices in (self._before, self._after, self._calls)
        ]

    def fill(self, cut: int) -> None:
        """Deal from the deck, cut at this place."""
        torch.index_select(_words(self._table), 0, self._places(0, cut), out=_words(self.rows))

    def check(self, cut: int, wrong_rows: torch.Tensor) -> None:
        """Add to each call's count of wrong rows."""
        expected = _words(self._table).index_select(0, self._places(1, cut))
        wrong = (_words(self.rows) != expected).any(1)
        wrong_rows.index_add_(0, self._indices[2], wrong.to(wrong_rows.dtype))

    def _places(self, which: int, cut: int) -> torch.Tensor:
        suits, places = self._indices[which].view(-1, 2).unbind(1)
        return suits * DECK_ROWS + (places + cut) % DECK_ROWS


def _words(rows: torch.Tensor) -> torch.Tensor:
    """Integers compare by their bits, and wide ones are quicker."""
    return rows.view(torch.int32 if rows.shape[1] == 1 else torch.int64)
