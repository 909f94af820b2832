"""Pinned words in which a kernel tells the host of a bad index. They are reused, and never freed."""

from offload.native import Struct, Word, address_of, at, compiled, libc, local, size_of

from . import driver
from .driver import PINNED_FOR_EVERY_GPU, ok

_REPORTS_IN_A_PAGE = 1024


class Report(Struct):
    told: int  # 0, until the kernel writes it
    gate: int  # the address of a word on the GPU, once a check has needed one
    # For a copy that is checked first, a number that no earlier check has left in the gate; else 0.
    ticket: int
    next_free: int


class Reports(Struct):
    mutex: libc.Mutex
    first_free: int
    tickets: int


@compiled
def give_report_back(reports: Reports, report: Report) -> None:
    libc.pthread_mutex_lock(reports.mutex)
    report.next_free, reports.first_free = reports.first_free, address_of(report)
    libc.pthread_mutex_unlock(reports.mutex)


@compiled
def take_report(reports: Reports, needs_gate: bool) -> int:
    """The address of a Report; or 0, and it fails. The GPU's context must be current."""
    libc.pthread_mutex_lock(reports.mutex)
    taken, new = reports.first_free, local(Word)
    reports.first_free = at(Report, taken).next_free if taken else 0
    reports.tickets = ticket = reports.tickets + 1
    libc.pthread_mutex_unlock(reports.mutex)
    if not taken:
        nbytes = _REPORTS_IN_A_PAGE * size_of(Report)
        if not ok(driver.cuMemHostAlloc(new, nbytes, PINNED_FOR_EVERY_GPU), "cuMemHostAlloc"):
            return 0
        taken = new.value
        libc.memset(taken, 0, nbytes)
        for number in range(1, _REPORTS_IN_A_PAGE):
            give_report_back(reports, at(Report, taken)[number])
    report = at(Report, taken)
    if needs_gate and not report.gate:
        if not ok(driver.cuMemAlloc(new, size_of(Word)), "cuMemAlloc"):
            give_report_back(reports, report)
            return 0
        report.gate = new.value
    report.told, report.ticket = 0, ticket if needs_gate else 0
    return taken
