"""`python -m offload check --runtime`, on real runtimes, and its two kinds of output."""

import ctypes.util
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from runtimes import REAL, needs_gcc, run_c_program, toy

from offload.__main__ import main
from offload.testing.prototypes import PROTOTYPES
from offload.testing.rules import RULES


def check(*arguments, **options):
    command = [sys.executable, "-m", "offload", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def cases_in(junit):
    return {case.get("name"): case for case in ElementTree.parse(junit).iter("testcase")}


def test_there_are_named_rules_for_every_routine():
    required = [rule for rule in RULES.values() if rule.is_required]
    assert len(required) >= 60
    assert all(re.fullmatch(r"\d\.\d, \d+(\.\d+)+", rule.section) for rule in required)
    cases = [(rule, case) for rule in required for case in rule.cases(list(rule.scope([0, 1, 2]))[:1])]
    assert {name for rule, case in cases for name in rule.program(case, 2).needs} >= PROTOTYPES.keys()


def test_the_manual_counts_the_rules_and_lists_the_open_ones():
    manual = (Path(__file__).parents[2] / "docs/conformance.rst").read_text()
    left_open = [name for name, rule in RULES.items() if not rule.is_required]
    assert f"There are {len(RULES)}, of which OpenMP requires {len(RULES) - len(left_open)}." in manual
    assert re.findall(r"^   ``(\S+)`` \|", manual, re.M) == left_open


@needs_gcc
@pytest.mark.parametrize("library", REAL)
def test_each_failure_of_a_real_runtime_is_confirmed_by_its_c_program(library, tmp_path):
    run, cases = check("--runtime", library, "--junit", tmp_path / "out.xml"), cases_in(tmp_path / "out.xml")
    failures = {name: found for name, case in cases.items() if (found := case.find("failure")) is not None}
    assert list(cases) == list(RULES)
    assert run.returncode == bool(failures), run.stderr
    assert re.search(r"rect\.random_rank_6 +5\.1, 3\.8\.6 +pass", run.stdout)
    # A release that fixes these still passes this test, but one that breaks another rule does not.
    assert all(name.startswith(("initial_device.", "invalid_device.")) for name in failures)
    for failure in failures.values():
        assert failure.text in run.stdout
        confirmed = run_c_program(failure.text, tmp_path)
        assert confirmed.returncode not in (0, 77)
        assert "aborts" not in failure.get("message") or "'-1' out of range" in confirmed.stderr


@needs_gcc
def test_the_table_and_the_xml(tmp_path):
    rules = ["rect.el*", "rect.one_*", "default.named"]
    (tmp_path / "libexit.so").symlink_to(toy("EXIT"))
    options = [word for rule in rules for word in ("--rule", rule)]
    run = check("--runtime", "libexit.so", "--junit", "out.xml", *options, cwd=tmp_path)
    rows = [line.split(None, 5) for line in run.stdout.splitlines() if re.match(r" +\d/4 ", line)]
    assert [(row[0], row[1], row[4]) for row in rows] == [
        ("1/4", "rect.element_sizes", "FAIL"),
        ("2/4", "rect.one_element", "pass"),
        ("3/4", "rect.one_null", "open"),
        ("4/4", "default.named", "open"),
    ]
    assert run.stdout.endswith("\n1 passed, 1 failed, 0 skipped, 2 left open\n")
    assert (run.returncode, run.stderr) == (1, "")
    suite, cases = ElementTree.parse(tmp_path / "out.xml").find("testsuite"), cases_in(tmp_path / "out.xml")
    assert [suite.get(key) for key in ("name", "tests", "failures", "skipped")] == [
        "libexit.so",
        "4",
        "1",
        "0",
    ]
    assert cases["rect.element_sizes"].find("failure").get("message").endswith("<odd> & unloved")
    assert cases["rect.one_null"].get("classname") == "open"
    assert cases["rect.one_null"].findtext("system-out") == "crashes (Segmentation fault)"


def run_main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["offload", "check", *arguments])
    main()


def test_our_own_routines_can_be_named(monkeypatch, capsys):
    run_main(monkeypatch, "--runtime", "offload", "--rule", "invalid_device.*", "--rule", "rect.highest_rank")
    assert "returns 64\n\n1 passed, 0 failed, 0 skipped, 1 left open" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--runtime", "/no/such/libomp.so"], "cannot be loaded as an OpenMP runtime: .*No such file"),
        (["--runtime", __file__], "cannot be loaded as an OpenMP runtime: .*ELF"),
        (["--runtime", ctypes.util.find_library("m")], "is no OpenMP runtime: it does not export"),
        (["--runtime", "offload", "--rule", "rectangle"], "no rule's name matches 'rectangle'"),
        (["--timeout", "3"], "need --runtime"),
        (["--runtime", "offload", "--timeout", "0"], "invalid duration value"),
        (["--runtime", "offload", "--junit", "/no/such/out.xml"], "can't open"),
    ],
)
def test_bad_arguments(arguments, message, monkeypatch, capsys):
    with pytest.raises(SystemExit) as exit:
        run_main(monkeypatch, *arguments)
    assert re.search(message, f"{exit.value}{capsys.readouterr().err}")


@needs_gcc
def test_a_library_that_crashes_while_it_loads(monkeypatch):
    with pytest.raises(SystemExit, match=r"while it is loaded, .*CRASH_AT_LOAD.so' crashes"):
        run_main(monkeypatch, "--runtime", toy("CRASH_AT_LOAD"))
