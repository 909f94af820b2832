"""The tree is as docs/architecture.rst says."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("native", "core", "transfer", "conversion", "hostcopy", "device", "dispatch", "entry"),
    *("interop", "inflight", "arrays", "queues", "openmp", "mapping", "fortran", "testing", "pyomp", "jit"),
]
PLUGINS = ["host", "nvptx"]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts).replace("plugins", "offload_plugins", 1).removesuffix(".__init__")


def imported_by(path):
    package = module_name(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


IMPORTS = {
    module_name(path): list(imported_by(path))
    for top in ("offload", "plugins")
    for path in (ROOT / top).rglob("*.py")
}


def imports_in(package):
    modules = [module for module in IMPORTS if f"{module}.".startswith(f"{package}.")]
    assert modules
    return [(module, name) for module in modules for name in IMPORTS[module]]


def folders_in(name):
    return {path.parent.name for path in (ROOT / name).glob("*/*.py")}


def test_every_folder_is_a_layer():
    assert folders_in("offload") == set(LAYERS)
    assert folders_in("plugins") == set(PLUGINS)
    assert folders_in("tests") - {"fake_cuda"} <= {*LAYERS, *PLUGINS}


@pytest.mark.parametrize(
    ("package", "highest"),
    [
        *((f"offload.{layer}", layer) for layer in LAYERS),
        *((f"offload_plugins.{plugin}", "device") for plugin in PLUGINS),
    ],
)
def test_imports_point_down(package, highest):
    allowed = (f"{package}.", *(f"offload.{layer}." for layer in LAYERS[: LAYERS.index(highest) + 1]))
    ours = [(module, name) for module, name in imports_in(package) if name.startswith("offload")]
    assert [(module, name) for module, name in ours if not name.startswith(allowed)] == []


def test_no_modules_import_each_other():
    def module_of(name):
        return name if name in IMPORTS else name.rpartition(".")[0]

    graph = {module: set(map(module_of, names)) & IMPORTS.keys() for module, names in IMPORTS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == IMPORTS.keys()


@pytest.mark.parametrize(
    "package", [*(f"offload.{layer}" for layer in LAYERS[1 : LAYERS.index("entry") + 1]), "offload_plugins"]
)
def test_the_copy_path_touches_no_python_object(package):
    marshalling = ("offload.native.cpython", "offload.native.Object")
    assert [(module, name) for module, name in imports_in(package) if name.startswith(marshalling)] == []


def test_one_module_knows_numbas_private_names():
    users = {module for module, names in IMPORTS.items() for name in names if name.startswith("numba.core")}
    assert users == {"offload.native.numba_internals"}
