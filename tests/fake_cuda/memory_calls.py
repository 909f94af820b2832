"""The fake's entry points for allocating, asking about addresses, and copying."""

import collections
import ctypes

from offload_plugins.nvptx.driver import CU_MEMORYTYPE_DEVICE, CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUmemPoolProps

from .memory import Pool, Region
from .results import ALREADY_REGISTERED, CAPTURE_UNSUPPORTED, NOT_FOUND, OUT_OF_MEMORY, put, require

CAPACITY = 16 << 30


class MemoryCalls:
    # Memory

    def _allocate(self, out, size, kind):
        require(size > 0)
        require(size <= CAPACITY, OUT_OF_MEMORY)
        put(out, self.memory.allocate(size, kind, self._context().gpu))

    def _release(self, address, kinds):
        region = self.memory.find(address)
        require(region and region.start == address and region.kind in kinds)
        self._wait_holding_up_others()
        self.memory.remove(region)

    def _cuMemGetInfo(self, free, total):
        put(free, CAPACITY - self.memory.bytes_in_use("device"))
        put(total, CAPACITY)

    def _cuMemAlloc(self, out, size):
        self._allocate(out, size, "device")

    def _cuMemAllocManaged(self, out, size, flags):
        self._allocate(out, size, "managed")

    def _cuMemHostAlloc(self, out, size, flags):
        self._allocate(out, size, "pinned")

    def _cuMemHostRegister(self, address, size, flags):
        require(not self.memory.meets(address, size), ALREADY_REGISTERED)
        self.memory.add(
            Region(address, size, "pinned", self._context().gpu, address, access=1 if flags & 8 else 3)
        )

    def _cuMemPoolCreate(self, out, properties):
        put(out, self._handle(Pool(CUmemPoolProps.from_address(properties).max_size)))

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        require(isinstance(self._handles[pool], Pool))

    def _cuMemPoolTrimTo(self, pool, nbytes):
        require(isinstance(self._handles[pool], Pool))

    def _cuMemAllocFromPoolAsync(self, out, size, handle, stream):
        """A graph owns what is allocated in its capture, and here keeps it for good."""
        pool, is_captured = self._handles[handle], self._stream(stream).is_capturing
        require(is_captured or size + sum(each.size for each in pool.regions) <= pool.max_size, OUT_OF_MEMORY)
        self._allocate(out, size, "device")
        region = self.memory.find(ctypes.c_int64.from_address(out).value)
        region.pool = pool
        if not is_captured:
            pool.regions.append(region)

    def _cuMemFreeAsync(self, address, handle):
        region, stream = self.memory.find(address), self._stream(handle)
        if not stream.is_capturing:
            stream.add(lambda: (self.memory.remove(region), region.pool.regions.remove(region)))

    def _cuMemAddressReserve(self, out, size, alignment, address, flags):
        put(out, self.memory.reserve(size))

    def _cuMemCreate(self, out, size, properties, flags):
        put(out, self._handle(None))

    def _cuMemMap(self, address, size, offset, handle, flags):
        self.memory.allocate(size, "device", self._context().gpu, at=address)

    def _cuMemSetAccess(self, address, size, access, count):
        self.memory.find(address).access = (ctypes.c_int32 * 3).from_address(access)[2]

    def _cuMemFree(self, address):
        self._release(address, ("device", "managed"))

    def _cuMemFreeHost(self, address):
        self._release(address, ("pinned",))

    _cuMemHostUnregister = _cuMemFreeHost

    def _cuMemGetAddressRange(self, start, size, address):
        region = self.memory.find(address)
        require(region and region.access, NOT_FOUND)
        put(start, region.start)
        put(size, region.size)

    def _cuPointerGetAttribute(self, out, code, address):
        region = self.memory.find(address)
        require(region and code == 16)
        put(out, region.access, ctypes.c_int32)

    def _cuPointerGetAttributes(self, count, codes, places, address):
        region = self.memory.find(address)
        answers = collections.defaultdict(int)
        if region:
            gpu = self._context().gpu if self._stack() else None
            is_mapped = region.access > 0 and (region.kind != "device" or region.gpu == gpu)
            answers.update(
                {2: 1 if region.kind == "pinned" else 2, 3: address * is_mapped, 8: region.kind == "managed"}
            )
            reserved = self.memory.reservation_of(region)
            answers.update({9: region.gpu, 11: reserved.start, 12: len(reserved)})
        asked = zip(
            (ctypes.c_int32 * count).from_address(codes),
            (ctypes.c_int64 * count).from_address(places),
            strict=True,
        )
        for code, place in asked:
            put(place, answers[code], ctypes.c_int32 if code in (2, 8, 9) else ctypes.c_int64)

    # Copies

    def _copy(self, stream, width, dst_rows, src_rows, dst_is_device=False, src_is_device=False):
        """The rows are each side's addresses, in rising order."""
        dst = self.memory.translate(dst_rows[0], dst_rows[-1] + width - dst_rows[0], dst_is_device)
        src = self.memory.translate(src_rows[0], src_rows[-1] + width - src_rows[0], src_is_device)
        require(dst and src and getattr(self.memory.find(dst_rows[0]), "access", 3) == 3)
        sources = [src + row - src_rows[0] for row in src_rows]
        if not self.memory.find(src_rows[0]):  # pageable memory is read before the call returns
            sources = [ctypes.string_at(source, width) for source in sources]

        def move():
            for row, source in zip(dst_rows, sources, strict=True):
                ctypes.memmove(dst + row - dst_rows[0], source, width)

        stream.add(move)
        if not self.memory.find(dst_rows[0]):
            self._run_until(stream, stream.mark())

    def _cuMemcpyAsync(self, dst, src, size, stream):
        if size:
            self._copy(self._stream(stream), size, [dst], [src])

    def _cuMemcpyBatchAsync(self, dsts, srcs, sizes, count, attributes, starts, kinds, failed, stream):
        require(stream not in (0, 1) and kinds == 1 and ctypes.c_int32.from_address(attributes).value == 1)
        require(not self._stream(stream).is_capturing, CAPTURE_UNSUPPORTED)
        for row in zip(
            *((ctypes.c_int64 * count).from_address(each) for each in (dsts, srcs, sizes)), strict=True
        ):
            self._cuMemcpyAsync(*row, stream)

    def _cuMemsetD8Async(self, dst, value, size, stream):
        backing = self.memory.translate(dst, size, must_be_known=True)
        require(backing)
        self._stream(stream).add(lambda: ctypes.memset(backing, value, size))

    def _pitched(self, copy, depth, stream):
        if 0 in (copy.width, copy.height, depth):
            return
        rows, is_device = [], []
        for side in (copy.dst, copy.src):
            is_device.append(side.memory_type == CU_MEMORYTYPE_DEVICE)
            base = side.device if is_device[-1] else side.host
            plane_rows, z = getattr(side, "height", 0), getattr(side, "z", 0)
            require(self.memory.find(base) or not is_device[-1])  # the bias fault
            require(side.pitch == 0 or side.x + copy.width <= side.pitch)
            require(depth == 1 or side.y + copy.height <= plane_rows)
            numbers = (
                (z + plane) * plane_rows + side.y + row
                for plane in range(depth)
                for row in range(copy.height)
            )
            rows.append([base + side.x + number * side.pitch for number in numbers])
        self._copy(self._stream(stream), copy.width, *rows, *is_device)

    def _cuMemcpy2DAsync(self, copy, stream):
        self._pitched(CUDA_MEMCPY2D.from_address(copy), 1, stream)

    def _cuMemcpy2DUnaligned(self, copy):
        self._cuMemcpy2DAsync(copy, 0)
        if CUDA_MEMCPY2D.from_address(copy).dst.memory_type != CU_MEMORYTYPE_DEVICE:
            self._cuStreamSynchronize(0)

    def _cuMemcpy3DAsync(self, address, stream):
        copy = CUDA_MEMCPY3D.from_address(address)
        self._pitched(copy, copy.depth, stream)
