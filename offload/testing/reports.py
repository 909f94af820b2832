"""The output of `python -m offload check --runtime`: a table that grows as the rules run, and JUnit XML."""

import collections
from collections.abc import Sequence
from typing import BinaryIO
from xml.etree import ElementTree

from .outcomes import Status
from .rules.rule import Rule
from .runner import Result, run_rule
from .worker import Worker


def _print_rows(worker: Worker, rules: Sequence[Rule]) -> list[Result]:
    """Each row starts before its rule runs, so a slow rule is seen by name."""
    results, width = [], max(len(rule.name) for rule in rules)
    print(f"\n{'':7}  {'Rule':{width}}  {'OpenMP':12}  Result")
    for number, rule in enumerate(rules, start=1):
        print(f"{f'{number}/{len(rules)}':>7}  {rule.name:{width}}  {rule.section:12}  ", end="", flush=True)
        results.append(result := run_rule(worker, rule))
        situation = f"{rule.statement}: " if result.status == Status.OBSERVED else ""
        print(f"{result.status}  {situation}{result.text}".rstrip(), flush=True)
    return results


def check_runtime(library: str, rules: Sequence[Rule], seconds_per_case: float) -> list[Result]:
    """Run the rules and print their results, and then a C program for each failure."""
    with Worker(library, seconds_per_case) as worker:
        count, _, toolchain = worker.description
        print(f"Runtime: {', '.join(toolchain.files) if toolchain else library}")
        print(f"Devices: {count}, and the host")
        results = _print_rows(worker, rules)
    for result in results:
        if result.c_program:
            print(f"\n---- {result.rule.name} ----\n{result.c_program}", end="")
    counts = collections.Counter(result.status for result in results)
    print(
        f"\n{counts[Status.PASSED]} passed, {counts[Status.FAILED]} failed, "
        f"{counts[Status.SKIPPED]} skipped, {counts[Status.OBSERVED]} left open"
    )
    return results


def write_junit(file: BinaryIO, library: str, results: Sequence[Result]) -> None:
    """A rule that is left open passes, with what the runtime did as its output."""
    counts, root = collections.Counter(result.status for result in results), ElementTree.Element("testsuites")
    totals = {"tests": len(results), "failures": counts[Status.FAILED], "skipped": counts[Status.SKIPPED]}
    suite = ElementTree.SubElement(root, "testsuite", {key: str(count) for key, count in totals.items()})
    suite.attrib |= {"name": library, "errors": "0", "time": f"{sum(each.seconds for each in results):.3f}"}
    for rule, status, text, seconds, c_program in results:
        kind = "required" if rule.is_required else "open"
        case = ElementTree.SubElement(
            suite, "testcase", classname=kind, name=rule.name, time=f"{seconds:.3f}"
        )
        properties = ElementTree.SubElement(case, "properties")
        for name, value in (("section", rule.section), ("statement", rule.statement)):
            ElementTree.SubElement(properties, "property", name=name, value=value)
        if status == Status.FAILED:
            ElementTree.SubElement(case, "failure", message=text).text = c_program
        elif status == Status.SKIPPED:
            ElementTree.SubElement(case, "skipped", message=text)
        elif text:
            ElementTree.SubElement(case, "system-out").text = text
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(file, "utf-8", xml_declaration=True)
