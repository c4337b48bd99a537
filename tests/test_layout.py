import ast
import subprocess
import sys
from pathlib import Path

import pytest

import kdist

PACKAGE = Path(kdist.__file__).parent
TYPES = ["_core", "batches", "kernels", "measures", "progress", "settings"]
LAYERS = dict.fromkeys(TYPES, 0) | {"_tables": 0, "_ops": 1, "_batching": 2, "_solvers": 3}
LAYERS |= {"text": 5, "cli": 6, "drift": 6, "sklearn": 6}
PUBLIC_FUNCTIONS = 4


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE))
)
def test_no_layer_imports_a_higher_one(path):
    layer = LAYERS.get(Path(path.relative_to(PACKAGE).parts[0]).stem, PUBLIC_FUNCTIONS)
    imported = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported += [f"{prefix}{alias.name}.".split(".") for alias in node.names]
    names = [name[1] for name in imported if name[0] == "kdist"]
    assert all(LAYERS.get(name, PUBLIC_FUNCTIONS) <= layer for name in names)


def test_the_public_names_load_no_text_and_change_no_setting():
    program = """
import sys, kdist
assert "jax" not in sys.modules
import jax, optax
before = dict(jax.config.values)
from kdist import *
distance([0], [1])
assert jax.config.values == before
assert not [name for name in sys.modules if name.startswith(("kdist.text", "kdist.cli"))]
assert not {"regex", "sklearn", "Stemmer", "tokenizers", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
