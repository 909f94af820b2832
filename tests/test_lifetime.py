"""A process's life: threads, forks, signals, garbage collection, exit, and memory over time."""

import concurrent.futures
import gc
import itertools
import weakref

import numpy as np
import pytest
from blocks import check_random_copies
from machine import DEVICES, FAKE, GPU, PLACES

import offload


def test_sixteen_threads_at_once(tiny_thresholds):
    places = itertools.cycle([("gpu", "host"), ("host", "gpu"), ("host", "host"), ("gpu", "pinned")])
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        runs = [
            threads.submit(check_random_copies, seed, *next(places), count=15, items=5000)
            for seed in range(16)
        ]
    assert [run.exception() for run in runs] == [None] * 16


def test_sixteen_threads_make_the_first_call(run_python):
    script = """
        import concurrent.futures, threading, machine, numpy as np, offload
        start = threading.Barrier(16)

        def work(number):
            src = np.arange(300 * 40).reshape(300, 40) + number
            expected, device = src[:, ::2].repeat(2, axis=1), number % offload.omp_get_initial_device()
            start.wait()
            there = offload.to_device(src[:, ::2], device=device)
            with offload.Queue(device) as queue:
                queue.copy(src[:, 1::2], there)
            return np.array_equal(src, expected)

        print(all(concurrent.futures.ThreadPoolExecutor(16).map(work, range(16))))
    """
    assert run_python(script) == "True"


def test_finalisers_run_in_the_middle_of_calls():
    """Each call starts with arrays, events and a queue that only the collector can free."""
    thresholds, watches, running, finalised_in = gc.get_threshold(), [], [], set()

    def call(function, *arguments, **options):
        gc.disable()
        queue, array = offload.Queue(place["device"]), offload.empty(500, int, device=GPU)
        cycle = [queue, array, offload.empty(500, int, **place), queue.barrier()]
        cycle.append(cycle)
        watches.append(weakref.ref(array, lambda _: finalised_in.update(running)))
        del cycle, queue, array
        running.append(function)
        gc.set_threshold(gc.get_count()[0] + 1 + number % 7)  # the collector starts some way into the call
        gc.enable()
        result = function(*arguments, **options)
        running.clear()
        return result

    try:
        for number, place in zip(range(40), itertools.cycle(PLACES.values())):
            src = np.arange(500) + number
            expected = np.r_[src[0], src[:-1]]
            there = call(offload.to_device, src, device=place["device"])
            call(offload.copy, there[1:], there[:-1])
            call(offload.target_enter_data, to=[src], device=GPU)
            call(offload.copy, offload.mapped(src, GPU), there)
            call(offload.target_exit_data, from_=[src], device=GPU)
            assert np.array_equal(src, expected)
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()
    assert finalised_in >= {offload.to_device, offload.target_enter_data, offload.target_exit_data}


def test_a_child_forked_before_first_use_has_every_device(run_python):
    script = """
        import os, sys, numpy as np, offload
        offload.to_host(np.ones(1 << 20))
        if os.fork() == 0:
            import machine
            print(offload.to_host(offload.to_device(np.arange(3), device=machine.GPU)), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script) == "[0 1 2]"


def test_a_fork_while_other_threads_copy_and_allocate(run_python):
    script = """
        import os, signal, threading, numpy as np, offload
        src, is_over = np.random.rand(600, 600), False

        def work():
            return (offload.to_host(offload.to_device(src.T, device=0)) == src.T).all()

        def keep_working():
            while not is_over:
                work()

        work()
        for _ in range(3):
            threading.Thread(target=keep_working).start()
        for _ in range(30):
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(not work())
            print(os.wait()[1], end="")
        is_over = True
    """
    assert run_python(script, OFFLOAD_HOST_DEVICES="1", CUDA_VISIBLE_DEVICES="") == "0" * 30


@pytest.mark.parametrize(
    ("handler", "raised"),
    [("signal.default_int_handler", "KeyboardInterrupt"), ("lambda *_: sys.exit()", "SystemExit")],
)
def test_a_signal_during_a_long_copy_is_raised_after_it(run_python, handler, raised):
    """Overlap makes the copy call back into Python, to give its temporary back."""
    script = f"""
        import signal, sys, time, numba, numpy as np, offload
        from offload.device import registry
        sys.stderr = sys.stdout
        signal.signal(signal.SIGALRM, {handler})
        numbers = np.zeros(10_000_000)
        memcpy = numba.njit(lambda *arguments: offload.omp_target_memcpy(*arguments))
        calls = (
            lambda: offload.copy(numbers[1:], numbers[:-1]),
            lambda: offload.omp_target_memcpy(numbers, numbers, numbers.nbytes - 8, 8, 0, -1, -1),
            lambda: memcpy(numbers, numbers, numbers.nbytes - 8, 8, 0, -1, -1),
        )
        for call in calls:
            call()
            numbers[:] = np.arange(len(numbers))
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.003)
                for _ in range(20):
                    call()
            except {raised}:
                print((np.diff(numbers[30:]) == 1).all(), len(registry.host().plugin._storage))
    """
    assert run_python(script).splitlines() == ["True 0"] * 3


def test_ctrl_c_stops_a_plugins_copy_and_a_compiled_loop(run_python):
    script = """
        import os, signal, threading, machine, numba, numpy as np, offload
        rows = np.ones((200_000, 2), "u1")
        there = offload.empty((200_000, 3), "u1", device=machine.OPAQUE_DEVICES[0])

        @numba.njit(nogil=True)
        def ask(count):
            for _ in range(count):
                offload.omp_get_num_devices()

        ask(1)
        offload.copy(there[:2, :2], rows[:2])
        for call in [lambda: offload.copy(there[:, :2], rows), lambda: ask(2**60)] * 3:
            try:
                threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    call()
            except KeyboardInterrupt:
                print(offload.to_host(there[0, :2]), end="")
    """
    assert run_python(script) == "[1 1]" * 6


def test_exit_while_a_daemon_thread_copies(run_python):
    script = """
        import threading, time, machine, numpy as np, offload

        def keep_copying(device):
            src = np.ones((1000, 1000))
            there = offload.to_device(src, device=device)
            ready.wait()
            while True:
                offload.copy(there, src.T)

        ready = threading.Barrier(3)
        for device in (-1, machine.HOST_DEVICES[0] if machine.FAKE else machine.GPU):
            threading.Thread(target=keep_copying, args=[device], daemon=True).start()
        ready.wait()
        time.sleep(0.2)
        print("leaving")
    """
    assert run_python(script) == "leaving"


def test_memory_stays_flat(run_python):
    """The fake driver is too slow for a million copies."""
    copies = {"host": 1_000_000, "host-device": 1_000_000, "gpu": 2000 if FAKE else 1_000_000}
    script = f"""
        import gc, mmap, machine, numpy as np, offload
        from offload.native import Word

        def in_use():
            gc.collect()
            free, total = Word(), Word()
            machine.cuda("cuMemGetInfo_v2", free, total)
            return np.array([int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE, -free.value])

        def work(share):
            src = np.ones((8, 8))
            for place, count in {copies}.items():
                dst = offload.empty((16, 16), "f8", **machine.PLACES[place])[4:12, 4:12]
                for _ in range(count // share):
                    offload.copy(dst, src)
            for number in range(10_000 // share):
                device = {[DEVICES[place] for place in ("gpu", "host-device", "opaque")]}[number % 3]
                offload.omp_target_free(offload.omp_target_alloc(4096, device), device)
                offload.empty(1 + number % 997, "u1", device=device)

        work(10)
        before = in_use()
        work(1)
        print(*(in_use() - before))
    """
    host, gpu = map(int, run_python(script).split())
    assert host < 4 << 20
    assert gpu < 4 << 20 or FAKE is None  # other processes may share a real one


def test_a_forked_child_copies_on_the_host_but_not_on_the_parents_gpu(run_python):
    script = """
        import os, machine, numpy as np, offload
        src = np.random.rand(1000, 1000)
        there, _ = offload.to_device(src), offload.to_host(src)
        if os.fork() == 0:
            print((offload.to_host(src) == src).all())
            for attempt in (lambda: offload.to_host(there), lambda: offload.empty(1, "u1")):
                try:
                    attempt()
                except offload.OffloadError as error:
                    print("spawn" in str(error), flush=True)
            del there
            os._exit(0)
        os.wait()
        print((offload.to_host(there) == src).all())
    """
    assert run_python(script).split() == ["True"] * 4


@pytest.mark.parametrize("when", ["queue_work()", "atexit.register(queue_work)"])
def test_exit_waits_for_queues_and_tasks_and_warns_of_failures(run_python, tmp_path, when):
    script = f"""
        import atexit, sys, time, machine, numpy as np, offload
        sys.stderr = sys.stdout
        results = np.memmap({str(tmp_path / "results")!r}, "u1", "w+", shape=3)
        ones = offload.to_device(np.ones(1, "u1"), device=machine.OPAQUE_DEVICES[0])
        plugin, copy = machine.OPAQUE_PLUGIN, machine.OPAQUE_PLUGIN.copy
        plugin.copy = lambda to, *rest: time.sleep(0.2) or (copy(to, *rest) if to < 0 else 1 / 0)
        queue = offload.Queue(-1)

        def queue_work():
            queue.copy(results[:1], ones)
            offload.omp_target_memcpy_async(results, ones, 1, 1, 0, -1, ones.device)
            queue.fill(ones, 0)

        {when}
    """
    assert "nobody waited for queued work that failed: fill: the opaque plugin" in run_python(script)
    assert (tmp_path / "results").read_bytes() == b"\1\1\0"


def test_a_forked_child_starts_its_queues_afresh(run_python):
    script = """
        import os, gates, machine, numpy as np, offload
        slow, result = offload.empty(1, "u1", device=machine.OPAQUE_DEVICES[0]), np.zeros(2, "u1")
        queue, on_gpu = offload.Queue(-1), offload.Queue(machine.GPU)
        with gates.stalled_plugin():
            event = queue.fill(slow, 1)
            offload.omp_target_memset_async(slow, 1, 1, slow.device)
            if os.fork() == 0:
                queue.fill(result[:1], 5).wait()
                offload.omp_target_memset_async(result[1:], 6, 1, -1)
                offload.taskwait()
                print(result.tolist() == [5, 6])
                for attempt, word in ((event.wait, "parent"), (on_gpu.barrier, "spawn")):
                    try:
                        attempt()
                    except offload.OffloadError as error:
                        print(word in str(error), flush=True)
                os._exit(0)
            os.wait()
        event.wait()
        offload.taskwait()
        print(offload.to_host(slow)[0] == 1)
    """
    assert run_python(script).split() == ["True"] * 4


def test_waiting_can_be_interrupted_and_idle_queues_keep_no_threads(run_python):
    script = """
        import _thread, os, threading, time, gates, machine, offload
        slow = offload.empty(1, "u1", device=machine.OPAQUE_DEVICES[0])
        threads, queue = len(os.listdir("/proc/self/task")), offload.Queue(-1)
        with gates.stalled_plugin():
            queue.fill(slow, 1)
            try:
                threading.Timer(0.1, _thread.interrupt_main).start()
                queue.wait()
            except KeyboardInterrupt:
                print("interrupted")
        queue.wait()
        time.sleep(1.5)
        print(offload.to_host(slow), len(os.listdir("/proc/self/task")) - threads)
    """
    assert run_python(script) == "interrupted\n[1] 0"
