"""What the steps marked `with_kernel` run on a GPU: the same names, arguments and results.

Importing this imports Triton. Nothing here waits for the device, so CUDA graphs can capture it.
"""

from __future__ import annotations

import torch
from torch import Tensor
from triton import cdiv

from rmm_fx.sketches import draw_kernel, row_kernels, sampling

_MOST_GRADIENTS = 3


def checked_sizes(x: Tensor, norms: Tensor) -> Tensor:
    result = norms.new_empty(norms.shape)
    grid = (cdiv(x.shape[0], row_kernels.CHECKED_ROWS.value),)
    row_kernels.check_sizes[grid](x, *x.stride(), *x.shape, norms.contiguous(), result)
    return result


def centre(x: Tensor, sizes: Tensor | None) -> Tensor:
    result = x.new_empty((1, x.shape[1]), dtype=torch.float32)
    grid = (cdiv(x.shape[1], row_kernels.CENTRE_COLUMNS.value),)
    sizes = None if sizes is None else sizes.contiguous()
    row_kernels.weighted_mean[grid](x, *x.stride(), *x.shape, sizes, result)
    return result


def sample(
    x_sizes: Tensor,
    centre: Tensor | None,
    output_grads: list[Tensor],
    k: int,
    spare: int,
    seed: Tensor,
    stream: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, layers = x_sizes.shape[0], len(output_grads)
    assert layers <= _MOST_GRADIENTS
    results = sampling.empty_sample(x_sizes, centre, output_grads, k, spare, seed)
    drawn, weights, y_sizes, sums = results
    tiles, all_widths = cdiv(rows, row_kernels.TILE_ROWS.value), sums.shape[0]
    tile_sums = sums.new_empty(tiles, all_widths)
    # The grid never reaches the repeats that fill the kernel's three places.
    gradients = (output_grads * _MOST_GRADIENTS)[:_MOST_GRADIENTS]
    layouts = [part for y in gradients for part in (y, *y.stride(), y.shape[1])]
    row_kernels.moments[(tiles, layers)](*layouts, rows, all_widths, y_sizes, tile_sums)

    x_sizes, scores = x_sizes.contiguous(), x_sizes.new_empty(rows)
    floor = (x_sizes, 0) if centre is None else (centre.contiguous(), centre.numel())
    draw_kernel.draw[(1 + cdiv(all_widths, draw_kernel.SUMMED_COLUMNS.value),)](
        *(x_sizes, *floor, y_sizes, layers, rows),
        *(k, k + spare, seed, stream, scores, drawn, weights),
        *(tile_sums, all_widths, sums),
        num_warps=draw_kernel.WARPS,
    )
    return results
