"""A plugin in plain Python: a device whose memory is temporary files.

    python examples/disk_plugin.py

With four methods, every front end works on it, and so do copies between it and a GPU.
"""

import ctypes
import os
import tempfile

import numpy as np

import offload

HOST = -1
OFFSET_BITS = 40  # an address is a file's descriptor, followed by an offset into the file


def host_bytes(address, nbytes):
    return memoryview((ctypes.c_char * nbytes).from_address(address))


class Disk(offload.plugin.Plugin):
    name = "disk"
    api_version = 1

    def __init__(self):
        self._files = {}

    def device_count(self):
        return 1

    def allocate(self, ordinal, nbytes):
        if nbytes >> OFFSET_BITS:
            raise MemoryError(f"a file may have fewer than 2**{OFFSET_BITS} bytes")
        file = tempfile.TemporaryFile()  # noqa: SIM115  (`free` closes it)
        file.truncate(nbytes)
        self._files[file.fileno()] = file
        return file.fileno() << OFFSET_BITS

    def free(self, ordinal, address):
        self._files.pop(address >> OFFSET_BITS).close()

    def copy(self, dst_ordinal, dst, src_ordinal, src, nbytes):
        if HOST not in (dst_ordinal, src_ordinal):
            return NotImplemented  # offload then goes through the host
        system_call, here, there = (os.preadv, dst, src) if dst_ordinal == HOST else (os.pwritev, src, dst)
        done, (descriptor, offset) = 0, divmod(there, 1 << OFFSET_BITS)
        while done < nbytes:
            done += system_call(descriptor, [host_bytes(here + done, nbytes - done)], offset + done)
        return None


def main():
    offload.plugin.register(Disk())
    [disk] = [device.number for device in offload.devices() if device.plugin == "disk"]
    offload.testing.check_device(disk)

    image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), "u1")
    stored = offload.to_device(image, device=disk)
    offload.fill(stored[100:120], (255, 0, 0))
    crop = offload.to_device(stored[90:200, 300:500], device=0)  # the GPU, if there is one
    image[100:120] = (255, 0, 0)
    np.testing.assert_array_equal(offload.to_host(crop), image[90:200, 300:500])
    print(f"Checked: device {disk} conforms, and a crop of an image on it reached device 0")


if __name__ == "__main__":
    main()
