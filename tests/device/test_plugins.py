"""Other people's plugins, and the conformance checks, which our own devices pass too."""

import textwrap
from pathlib import Path

import pytest
from machine import DEVICES, OPAQUE_DEVICES, OPAQUE_PLUGIN

import offload
from offload.testing import ConformanceError, check_device
from offload.testing.front_ends import CHECKS

MANUAL = (Path(__file__).parents[2] / "docs/plugins.rst").read_text()
PLUGIN = (
    textwrap.dedent(MANUAL.partition(".. code:: python")[2].partition("The contract")[0])
    + """
class Idle(Shelf):
    def copy(self, *arguments):
        pass

class FromTheFuture(Shelf):
    api_version = 2
"""
)


@pytest.fixture
def run_installed(run_python, tmp_path):
    """Run a script with the given classes installed as plugins, as pip would leave them."""

    def run(script, **plugins):
        (tmp_path / "shelf.py").write_text(PLUGIN)
        metadata = tmp_path / "shelf-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: shelf\nVersion: 1\n")
        lines = [f"{name} = shelf:{kind}\n" for name, kind in plugins.items()]
        (metadata / "entry_points.txt").write_text("[offload.plugins]\n" + "".join(lines))
        prologue = f"import sys; sys.path.append({str(tmp_path)!r})\n"
        return run_python(prologue + textwrap.dedent(script), CUDA_VISIBLE_DEVICES="")

    return run


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("check", CHECKS.values(), ids=lambda check: check.__name__.strip("_"))
def test_our_devices_pass_each_check_of_the_front_ends(check, place):
    assert check(DEVICES[place]) is None


def test_an_installed_plugin_passes(run_installed):
    script = """
        import offload
        offload.testing.check_device(0)
        print(offload.devices(), offload.device.registry.targets()[0].plugin.blocks)
    """
    expected = (
        "[Device(number=0, plugin='shelf', ordinal=0, name='shelf device 0', capabilities=frozenset())] {}"
    )
    assert run_installed(script, shelf="Shelf") == expected


def test_the_check_command_reports_every_plugin(run_installed):
    script = """
        import runpy
        sys.argv[1:] = ["check"]
        try:
            runpy.run_module("offload", run_name="__main__")
        except SystemExit as exit:
            print(exit)
    """
    output = run_installed(script, good="Shelf", idle="Idle", new="FromTheFuture", typo="Self").splitlines()
    assert output[:2] == ["ok: device -1, the host", "ok: device 0, good device 0"]
    assert output[2].startswith('FAILED: device 1, of the idle plugin, breaks the rule "a copy to the device')
    assert "no devices from the new plugin: FromTheFuture is for version 2" in "".join(output)
    assert "no devices from the typo plugin: module 'shelf' has no attribute 'Self'" in output
    assert output[-1] == "offload: 1 of 3 failed"


def test_registering(run_installed):
    script = """
        import offload, shelf
        offload.plugin.register(shelf.Shelf())
        for bad in (shelf.Shelf, shelf.FromTheFuture(), shelf.Shelf(), offload.devices() and shelf.Idle()):
            try:
                offload.plugin.register(bad)
            except (TypeError, offload.OffloadError) as error:
                print(error)
        print(offload.devices()[0].plugin)
    """
    expected = [
        "not an instance",
        "version 2",
        "too late for plugin 'Shelf'",
        "too late for plugin 'Idle'",
        "Shelf",
    ]
    assert all(part in line for part, line in zip(expected, run_installed(script).splitlines(), strict=True))


def _raise(error):
    raise error


_copy, _allocate = OPAQUE_PLUGIN.copy, OPAQUE_PLUGIN.allocate


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("allocate", lambda ordinal, nbytes: None, "allocate gives ranges.*NoneType"),
        ("allocate", lambda ordinal, nbytes: 0, "allocate gives ranges.*from 1 to below"),
        ("allocate", lambda ordinal, nbytes: 1 << 50, "allocate gives ranges.*not the same"),
        ("allocate", lambda ordinal, nbytes: _allocate(ordinal, nbytes - 1), "to the device and back"),
        ("copy", lambda *_: NotImplemented, "to the device and back.*declined"),
        ("copy", lambda *_: _raise(OSError("unplugged")), "to the device and back.*unplugged"),
        (
            "copy",
            lambda to, dst, of, src, n: _copy(to, dst, of, src, min(n, 65536)),
            "to the device and back.*byte 65536 of",
        ),
        (
            "copy",
            lambda to, dst, of, src, n: (
                _copy(to, dst, of, src, n) or (to < 0 and _copy(to, dst + n, of, src, 1))
            ),
            "to the device and back.*wrote outside",
        ),
        (
            "copy",
            lambda to, dst, of, src, n: _copy(to, dst if to < 0 else dst >> 32 << 32, of, src, n),
            "may point into",
        ),
        (
            "copy",
            lambda to, dst, of, src, n: None if to == of else _copy(to, dst, of, src, n),
            "within a device",
        ),
    ],
)
def test_a_broken_plugin_is_told_the_rule(method, broken, message, monkeypatch):
    monkeypatch.setitem(vars(OPAQUE_PLUGIN), method, broken)
    monkeypatch.setitem(
        vars(OPAQUE_PLUGIN),
        "free",
        lambda ordinal, address: OPAQUE_PLUGIN.blocks.pop((ordinal, address >> 32), 0),
    )
    with pytest.raises(ConformanceError, match=f"opaque plugin, breaks the rule .*{message}"):
        check_device(OPAQUE_DEVICES[0])


@pytest.mark.parametrize(
    ("raised", "seen"), [(MemoryError, offload.OutOfMemoryError), (KeyError, offload.OffloadError)]
)
def test_a_failed_allocation_names_the_plugin(raised, seen, monkeypatch):
    monkeypatch.setitem(vars(OPAQUE_PLUGIN), "allocate", lambda *_: _raise(raised))
    with pytest.raises(seen, match=f"the opaque plugin failed: {raised.__name__}"):
        offload.empty(1, "u1", device=OPAQUE_DEVICES[0])
    assert offload.omp_target_alloc(1, OPAQUE_DEVICES[0]) == 0
