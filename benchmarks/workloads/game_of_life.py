"""Conway's Game of Life on a uint8 board with a zero border, recording the population (slice style)."""

import numpy as np


def kernel(board, generations):
    cells = board.copy()
    population = np.zeros(generations, dtype=np.int64)
    for t in range(generations):
        neighbor_count = (
            cells[:-2, :-2]
            + cells[:-2, 1:-1]
            + cells[:-2, 2:]
            + cells[1:-1, :-2]
            + cells[1:-1, 2:]
            + cells[2:, :-2]
            + cells[2:, 1:-1]
            + cells[2:, 2:]
        )
        cells[1:-1, 1:-1] = (neighbor_count == 3) | ((cells[1:-1, 1:-1] == 1) & (neighbor_count == 2))
        population[t] = cells.sum()
    return cells, population


def _make_inputs(rng, n, m, t):
    return np.pad((rng.random((n - 2, m - 2)) < 0.35).astype(np.uint8), 1), t


def small(rng):
    return _make_inputs(rng, 43, 77, 17)


def large(rng):
    return _make_inputs(rng, 2000, 2500, 150)


def peers():
    import numba as nb

    u8 = np.uint8

    @nb.njit(parallel=True, fastmath=True)
    def advance_step(cells, next_cells):
        n, m = cells.shape
        total = 0
        for i in nb.prange(n - 2):
            a, b, c, d = cells[i], cells[i + 1], cells[i + 2], next_cells[i + 1]
            for j in range(m - 2):
                s = u8(a[j] + a[j + 1] + a[j + 2] + b[j] + b[j + 2] + c[j] + c[j + 1] + c[j + 2])
                d[j + 1] = u8(s | b[j + 1]) == u8(3)
            row_population = np.int32(0)
            for j in range(m):
                row_population = np.int32(row_population + d[j])
            total += row_population
        return total

    def run_tuned(board, generations):
        cells, next_cells = board.copy(), board.copy()
        population = np.zeros(generations, dtype=np.int64)
        border_population = int(board[0].sum() + board[-1].sum())
        for t in range(generations):
            population[t] = advance_step(cells, next_cells) + border_population
            cells, next_cells = next_cells, cells
        return cells, population

    return {"numpy": kernel, "numba": nb.njit(kernel), "numba-tuned": run_tuned}
