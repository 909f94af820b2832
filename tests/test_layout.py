"""The tree is as docs/architecture.rst says."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["native", "core", "arrays", "queues", "openmp", "mapping", "fortran", "testing"]


def imported_by(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(
    "folder", [*(f"offload/{layer}" for layer in LAYERS), "plugins/host", "plugins/nvptx"]
)
def test_imports_point_down(folder):
    top, name = folder.split("/")
    below = LAYERS[: LAYERS.index(name if top == "offload" else "core") + 1]
    allowed = (f"offload_plugins.{name}.", *(f"offload.{layer}." for layer in below))
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts).replace("plugins", "offload_plugins")
        ours = [each for each in imported_by(path, package) if each.startswith("offload")]
        assert [each for each in ours if not each.startswith(allowed)] == [], path
