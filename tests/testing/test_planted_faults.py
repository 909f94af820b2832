"""Each fault planted in a runtime is caught by a named rule, and confirmed by that rule's C program."""

import re
import signal

import pytest
from runtimes import needs_gcc, run_c_program, toy

from offload.testing.c_source import c_source
from offload.testing.outcomes import Status
from offload.testing.rules import RULES
from offload.testing.rules.rule import Case
from offload.testing.runner import run_rule
from offload.testing.worker import Worker

pytestmark = needs_gcc
REQUIRED = [rule for rule in RULES.values() if rule.is_required]


def first_failure(fault):
    """Of the large rules it runs only those that are quick."""
    with Worker(toy(fault), 60) as worker:
        rules = (rule for rule in REQUIRED if not rule.is_large or "_bits" in rule.name)
        return next(result for rule in rules if (result := run_rule(worker, rule)).status == Status.FAILED)


def failing_call(source):
    """The numbers that the C program passes to the routine, from the third argument to the devices."""
    arguments = re.findall(
        r"/\* (?!dst |src |guard )\w+ \*/ (?:\(size_t\[\]\))?(.*?)(?:,|\);)$", source, re.M
    )
    return " ".join(arguments)


@pytest.mark.parametrize(
    ("fault", "rule", "text", "smallest"),
    [
        ("SWAPPED_DIMENSION", "rect.whole_array", "of dst is", "1 2 {2, 1} {0, 0} {0, 0} {2, 1} {2, 1} 0 0"),
        ("DROPPED_OFFSET", "rect.src_offsets", "byte 0 of dst", "1 2 {1, 1} {0, 0} {1, 0} {1, 1} {2, 1} 0 0"),
        ("BYTE_TOO_MANY", "rect.whole_array", "byte 1 of dst", "1 1 {1} {0} {0} {1} {1} 0 0"),
        ("CRASH", "rect.element_sizes", "crashes", "3 2 {1, 1} {0, 0} {0, 0} {1, 1} {1, 1} 1 0"),
        ("EXIT", "rect.element_sizes", "exits with 3: toy: <odd> & unloved", None),
        ("FLAT_BYTE_TOO_MANY", "memcpy.round_trip", "wrote outside the 1 bytes", None),
        ("FLAT_DROPPED_OFFSET", "memcpy.src_offset", "from device 0 to the host", "1 0 1 host 0"),
        ("NO_PEER_COPY", "memcpy.length", "from device 1 to device 0, omp_target_memcpy returned 22", None),
        (
            "NARROW_PITCH",
            "rect.pitch_past_32_bits",
            "of dst is",
            "1 2 {2, 1} {0, 0} {0, 0} {2, 4294967296} {2, 1} 0 0",
        ),
        ("WIDE_MEMSET", "memset.count", "byte 1 of dst is 92", None),
        ("NO_ORDER", "depend.in_after_out", "of small is", None),
        ("INVALID_IS_IGNORED", "invalid_device.fatal", "omp_target_alloc returned, but must end", None),
    ],
)
def test_a_fault_is_named_made_small_and_confirmed(fault, rule, text, smallest, tmp_path):
    result = first_failure(fault)
    assert result.rule.name == rule
    assert text in result.text
    assert smallest in (None, failing_call(result.c_program))
    faulty = run_c_program(result.c_program, tmp_path)
    assert faulty.returncode == {"CRASH": -signal.SIGSEGV, "EXIT": 3}.get(fault, 1)
    if wrong_byte := re.search(r"byte \S+ of \w+ is \d+, not \d+", result.text):
        assert faulty.stdout.strip() == wrong_byte[0]
    sound = run_c_program(result.c_program.replace(toy(fault), toy()), tmp_path)
    assert sound.returncode == (-signal.SIGABRT if rule == "invalid_device.fatal" else 0)


@pytest.mark.parametrize(
    ("fault", "rule", "status", "text"),
    [
        ("SET_FOLLOWS_NOTHING", "depend.inoutset", Status.FAILED, "on device 0, byte"),
        ("SET_FOLLOWS_NOTHING", "depend.mutexinoutset", Status.PASSED, ""),
        ("STAYS_PRESENT", "disassociate.absent", Status.FAILED, "omp_target_is_present returned 1"),
        ("FAILS_WHEN_OLD", "memcpy.round_trip", Status.FAILED, "did not recur in a new process"),
        ("RANK_3_ONLY", "rect.random_rank_3", Status.PASSED, ""),
        ("RANK_3_ONLY", "rect.random_rank_4", Status.SKIPPED, "fewer than 4 dimensions"),
        ("RANK_3_ONLY", "rect_async.random", Status.PASSED, "27 of 54 cases skipped"),
        ("NONE", "rect.one_null", Status.OBSERVED, "crashes"),
        ("NONE", "associate.host", Status.OBSERVED, "returns 22"),
        (
            "FLAT_BYTE_TOO_MANY",
            "rect.overlap",
            Status.OBSERVED,
            "of `both` [0, 1]; returns 0, writes other",
        ),
    ],
)
def test_one_rule(fault, rule, status, text):
    with Worker(toy(fault), 60) as worker:
        result = run_rule(worker, RULES[rule])
    assert result.status == status
    assert text in result.text


def test_a_hang_is_a_failure_and_the_next_rule_runs():
    hanging = RULES["rect.element_sizes"]
    hanging = hanging._replace(examples=[hanging.examples[2]._replace(volume=(1, 1))])
    with Worker(toy("HANG"), 0.5) as worker:
        outcome = worker.run(hanging, next(hanging.cases([(1, 0)])))
        assert outcome == (Status.FAILED, "in omp_target_memcpy_rect, the runtime hangs for 0.5 s")
        assert run_rule(worker, RULES["devices.count"]).status == Status.PASSED


def test_a_child_that_ends_between_two_cases_does_not_end_the_run():
    with Worker(toy(), 60) as worker:
        worker._child.kill()
        worker._child.join()
        assert "did not recur" in run_rule(worker, RULES["devices.count"]).text
        assert run_rule(worker, RULES["devices.count"]).status == Status.PASSED


def test_a_fault_of_the_kits_own_is_not_blamed_on_the_runtime():
    rule = RULES["invalid_device.fatal"]
    with Worker(toy(), 60) as worker, pytest.raises(KeyError, match="no such routine"):
        worker.run(rule, Case((), "no such routine"))


def test_a_sound_runtime_keeps_every_rule_in_python_and_in_c(tmp_path):
    with Worker(toy(), 60) as worker:
        _, host, toolchain = worker.description
        for rule in REQUIRED:
            assert run_rule(worker, rule)[1:3] == (Status.PASSED, ""), rule.name
            case = list(rule.cases(list(rule.scope([0, 1, host]))[:2]))[-1]
            source = c_source(rule.program(case, host), toolchain, rule.name, [rule.statement])
            if "(inoutset:" not in source:  # GCC knows that kind only from release 13
                run = run_c_program(source, tmp_path)
                is_fatal = rule.name == "invalid_device.fatal"
                assert (run.returncode, run.stdout) == (
                    (-signal.SIGABRT, "") if is_fatal else (0, "passed\n")
                )
