"""Imports point down, and the three jobs don't import each other."""

import ast
from pathlib import Path

import pytest

import acclimate

ROOT = Path(acclimate.__file__).parent
BASE = {"errors", "extras", "images", "models", "store"}
JOBS = {"drift", "incremental", "federated"}
ALLOWED = dict.fromkeys(BASE | JOBS, BASE) | {"api": BASE | JOBS}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, part, *_ in (f"{start}{each.name}.".split(".") for each in node.names):
                if package == "acclimate" and part != "__version__":
                    yield part


@pytest.mark.parametrize("part", sorted(ALLOWED))
def test_imports_point_down(part):
    files = [*(ROOT / part).rglob("*.py"), *ROOT.glob(f"{part}.py")]
    wrong = {
        (file.name, each) for file in files for each in set(imported_parts(file)) - ALLOWED[part] - {part}
    }
    assert files and not wrong
