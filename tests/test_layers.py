"""The package keeps to the layers of docs/architecture.md, and declares what it imports."""

import ast
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lightning_marglik"
LAYERS = [
    {"callback", "__init__", "plotting"},
    {"trained", "posterior", "selection", "assessment"},
    {"finished", "loaders"},
    {"watching"},
    {"tuning"},
    {"cross_validation"},
    {"laplace", "residuals", "saliency", "evidence"},
    {"estimators"},
    {"curvature"},
    {
        "objective",
        "term",
        "reading",
        "batches",
        "snapshots",
        "spool",
        "trees",
        "devices",
        "likelihoods",
        "priors",
        "ranks",
        "hyperparameters",
        "augmentation",
        "errors",
    },
]
FILES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))


def imports(file):
    for node in ast.walk(ast.parse((PACKAGE / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


def layer(name):
    return next(depth for depth, names in enumerate(LAYERS) if name in names)


@pytest.mark.parametrize("file", FILES)
def test_a_file_imports_from_its_own_layer_or_below(file):
    folder = re.split(r"[/.]", file)[0]
    for top, *rest in imports(file):
        assert top != "lightning" or folder == "callback"
        assert top != "lightning_marglik" or not rest or layer(rest[0]) >= layer(folder)
    source = (PACKAGE / file).read_text(encoding="utf-8")
    private = re.findall(r"Backward\d|\._saved_|_input_metadata|\._version\b", source)
    assert not private or file.startswith("curvature/autograd/")


def test_the_dependencies_are_what_is_imported():
    imported = {top for file in FILES for top, *_ in imports(file)} - sys.stdlib_module_names
    imported -= {"lightning_marglik", "matplotlib", "backpack"}  # The last two are extras.
    listed = re.search(
        r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )
    declared = {name.replace("-", "_") for name in re.findall(r'"([\w-]+)', listed[1])}
    assert declared == imported | {"pytorch_lightning"}  # `namespaces.py` imports it by name.
