"""A C OpenMP program's copy loop, ported line by line to numba's `@njit`.

    python examples/ported_c_loop.py

The original sends an n x n matrix to the device as square tiles that lie one after another:

    double *upload_tiles(const double *matrix, size_t n, size_t side, int device) {
        size_t across = n / side;
        double *tiles = omp_target_alloc(n * n * sizeof *matrix, device);
        if (!tiles) return NULL;
        for (size_t t = 0; t < across * across; t++) {
            size_t volume[] = {side, side};
            size_t dst_offsets[] = {t * side, 0}, src_offsets[] = {t / across * side, t % across * side};
            size_t dst_dimensions[] = {n * across, side}, src_dimensions[] = {n, n};
            if (omp_target_memcpy_rect(tiles, matrix, sizeof *matrix, 2, volume, dst_offsets, src_offsets,
                                       dst_dimensions, src_dimensions, device, omp_get_initial_device())) {
                omp_target_free(tiles, device);
                return NULL;
            }
        }
        return tiles;
    }
"""

import numba
import numpy as np

import offload
from offload import omp_initial_device, omp_target_alloc, omp_target_free, omp_target_memcpy_rect

NULL = np.uintp(0)  # a plain 0 is signed, and numba would make a float of the two kinds


@numba.njit(nogil=True)
def upload_tiles(matrix, n, side, device):
    across = n // side
    tiles = omp_target_alloc(n * n * matrix.itemsize, device)
    if not tiles:
        return NULL
    for t in range(across * across):
        volume = side, side
        offsets = (t * side, 0), (t // across * side, t % across * side)
        dimensions = (n * across, side), (n, n)
        if omp_target_memcpy_rect(
            tiles, matrix, matrix.itemsize, 2, volume, *offsets, *dimensions, device, omp_initial_device
        ):
            omp_target_free(tiles, device)
            return NULL
    return tiles


def main():
    n, side, device = 1024, 128, offload.omp_get_default_device()
    matrix = np.random.default_rng(0).random((n, n))
    tiles = upload_tiles(matrix, n, side, device)
    if not tiles:
        raise SystemExit(offload.last_error())

    expected = matrix.reshape(n // side, side, n // side, side).swapaxes(1, 2)
    there = offload.from_pointer(tiles, expected.shape, matrix.dtype, device=device)
    np.testing.assert_array_equal(offload.to_host(there), expected)

    # Without the loop, and quicker: the tiles are only another view of the matrix.
    offload.fill(there, 0)
    offload.copy(there, expected)
    np.testing.assert_array_equal(offload.to_host(there), expected)
    omp_target_free(tiles, device)
    print(f"Checked: {(n // side) ** 2} tiles arrived on device {device}")


if __name__ == "__main__":
    main()
