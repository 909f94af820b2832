"""Swap sequences of a language model's paged key-value cache out to the host, and back.

    python examples/kv_cache.py

A sequence's pages are scattered over the device's pool, and go to whichever pages of the host's are free.
Each layer is an array of its own, as in a server. One `copy_indexed` moves the pages for all of them, with no
packed copy on either side.
"""

import argparse
import time

import numpy as np

import offload

PAGE = (16, 8, 128)  # tokens, heads, and values in a head
PAGE_AXIS = 1  # after key or value


class Pool:
    def __init__(self, layers, pages, rng, **place):
        self.layers = [offload.empty((2, pages, *PAGE), "f2", **place) for _ in range(layers)]
        self._free = rng.permutation(pages).tolist()  # as scattered as after hours of serving
        self.pages_of = {}

    def allot(self, sequence, count):
        self.pages_of[sequence] = [self._free.pop(0) for _ in range(count)]
        return self.pages_of[sequence]

    def release(self, sequence):
        self._free += self.pages_of.pop(sequence)


def move(sequence, dst, src):
    pages = src.pages_of[sequence]
    new_pages = dst.allot(sequence, len(pages))
    offload.copy_indexed(dst.layers, src.layers, dst_index=new_pages, src_index=pages, axis=PAGE_AXIS)
    src.release(sequence)


def admit(sequence, pool, contents):
    pages = pool.allot(sequence, contents[0].shape[PAGE_AXIS])
    offload.copy_indexed(pool.layers, list(contents), dst_index=pages, axis=PAGE_AXIS)


def contents_of(sequence, pool):
    pages, layers = pool.pages_of[sequence], len(pool.layers)
    contents = np.empty((layers, 2, len(pages), *PAGE), "f2")
    offload.copy_indexed(list(contents), pool.layers, src_index=pages, axis=PAGE_AXIS)
    return contents


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--sequences", type=int, default=8, help="of 4 to 32 pages each")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if min(options.layers, options.sequences) < 1:
        parser.error("the counts must be at least 1")

    lengths = rng.integers(4, 33, options.sequences)
    device, host = (Pool(options.layers, lengths.sum(), rng, kind=kind) for kind in ("device", "pinned"))
    originals = [rng.integers(0, 2**16, (options.layers, 2, length, *PAGE), "u2") for length in lengths]
    for sequence, bits in enumerate(originals):
        admit(sequence, device, bits.view("f2"))

    nbytes = sum(bits.nbytes for bits in originals)
    for name, dst, src in (("out", host, device), ("in", device, host)):
        began = time.perf_counter()
        for sequence in rng.permutation(options.sequences):
            move(sequence, dst, src)
        print(f"swapped {nbytes / 1e6:.0f} MB {name} in {1e3 * (time.perf_counter() - began):.1f} ms")
        for layer in src.layers:
            offload.fill(layer, 0)  # as other sequences would overwrite it

    for sequence, bits in enumerate(originals):
        np.testing.assert_array_equal(contents_of(sequence, device).view("u2"), bits)
    print("Checked: every sequence came back bit for bit")


if __name__ == "__main__":
    main()
