"""Start-up, settings, forks and the command line, each in a new process."""

import errno

import pytest

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_host_copies_never_load_the_gpu_plugin(run_python):
    script = """
        import sys, numpy as np, offload
        a, b = np.zeros(4), np.arange(4.0)
        offload.copy(a, b[::-1])
        pointer = offload.omp_target_alloc(32, -1)
        offload.omp_target_memcpy(pointer, a, 32, 0, 0, -1, -1)
        result = offload.to_host(offload.from_pointer(pointer, 4, "f8", device=-1))
        print(result, "offload_plugins.nvptx" in sys.modules)
    """
    assert run_python(script) == "[3. 2. 1. 0.] False"


def test_fresh_gpu_memory_is_not_taken_for_the_hosts(run_python):
    script = """
        import machine, numpy as np, offload
        pointer = offload.omp_target_alloc(8, machine.GPU)
        print(offload.omp_target_memcpy(np.zeros(1), pointer, 8, 0, 0, -1, -1))
    """
    assert run_python(script) == str(errno.EINVAL)


def test_without_devices_the_default_is_the_host(run_python):
    script = """
        import offload
        kinds = {type(offload.empty(2, "u1", kind=kind)).__name__ for kind in ("device", "managed", "pinned")}
        print(offload.devices(), offload.omp_get_default_device(), offload.omp_get_initial_device(), kinds)
    """
    for variables in (NO_GPU, {"OMP_TARGET_OFFLOAD": "DISABLED", "OFFLOAD_HOST_DEVICES": "2"}):
        assert run_python(script, **variables) == "[] 0 0 {'ndarray'}"


@pytest.mark.parametrize(
    ("variables", "expression", "output"),
    [
        ({"OFFLOAD_HOST_DEVICES": "3", "OMP_DEFAULT_DEVICE": "2"}, "empty(1, 'u1').device", "2"),
        ({"OMP_DEFAULT_DEVICE": "-1"}, "omp_get_default_device()", "0"),
        ({"OMP_TARGET_OFFLOAD": "mandatory"}, "omp_get_default_device()", "-4"),
        ({"OMP_TARGET_OFFLOAD": "mandatory"}, "omp_target_alloc(8, 5)", "OffloadError"),
        ({"OMP_TARGET_OFFLOAD": "mandatory"}, "omp_target_alloc(8, 0) > 0", "True"),
        ({"OFFLOAD_HOST_DEVICES": "many"}, "devices()", "OFFLOAD_HOST_DEVICES is 'many'"),
        ({"OFFLOAD_NVPTX_ROUTE": "fast"}, "devices()", "one of auto, driver, kernel, staged"),
        ({"OFFLOAD_NUM_THREADS": "0"}, "to_host(b'a')", "OFFLOAD_NUM_THREADS is '0'"),
        ({"NUMBA_DISABLE_JIT": "1"}, "to_host(b'a')", "unset NUMBA_DISABLE_JIT"),
    ],
)
def test_settings(run_python, variables, expression, output):
    script = f"""
        import offload
        try:
            print(offload.{expression})
        except Exception as error:
            print([kind.__name__ for kind in type(error).__mro__], error)
    """
    result = run_python(script, **NO_GPU, **variables)
    assert result == output or (not output[-1].isdigit() and output in result)


@pytest.mark.parametrize(
    ("variables", "workers"), [({"OFFLOAD_NUM_THREADS": "5"}, 4), ({"OMP_NUM_THREADS": "1,4"}, 0)]
)
def test_workers_start_on_demand_and_then_sleep(run_python, variables, workers):
    script = """
        import os, time, numpy as np, offload
        src = np.random.rand(1000, 1000)
        offload.to_host(src[:1])
        before = len(os.listdir("/proc/self/task"))
        assert (offload.to_host(src) == src).all()
        time.sleep(0.2)
        started = time.process_time()
        time.sleep(0.3)
        print(len(os.listdir("/proc/self/task")) - before, time.process_time() - started < 0.1)
    """
    assert run_python(script, **variables) == f"{workers} True"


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


def test_a_plugins_exception_is_the_cause(run_python):
    script = """
        import machine, numpy as np, offload
        machine.OPAQUE_PLUGIN.copy = lambda *_: 1 / 0
        try:
            offload.to_device(np.ones(3), device=machine.OPAQUE_DEVICES[0])
        except offload.OffloadError as error:
            print(error, "|", type(error.__cause__.__cause__).__name__)
    """
    expected = (
        "to_device: the opaque plugin failed: ZeroDivisionError('division by zero') | ZeroDivisionError"
    )
    assert run_python(script) == expected


def test_info_says_why_devices_are_missing(run_python):
    output = run_python(None, "-m", "offload", "info", OFFLOAD_HOST_DEVICES="1", **NO_GPU)
    assert output.startswith("device 0: host device 0")
    assert "no devices from the nvptx plugin: " in output


def test_demo(run_python):
    assert "Checked: the block matches" in run_python(None, "-m", "offload", "demo")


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
