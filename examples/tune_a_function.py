"""Tunes a function of your own over configs that are dicts. It runs on the CPU, without torch."""

import numpy as np

import autotune_model


def transposed(x, rows, columns):
    out = np.empty(x.shape[::-1], x.dtype)
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], columns):
            out[j : j + columns, i : i + rows] = x[i : i + rows, j : j + columns].T
    return out


tiles = (16, 32, 64, 128, 256, 512, 1024)
fast = autotune_model.tune(transposed, [{"rows": r, "columns": c} for r in tiles for c in tiles])
for size in (512, 1024):
    x = np.random.default_rng(0).random((size, 1024))
    assert np.array_equal(fast(x), x.T)
    print(size, fast.choose(x))
