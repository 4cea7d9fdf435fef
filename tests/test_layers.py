"""The layers of docs/architecture.md, checked on the source."""

import ast
import functools
from pathlib import Path

import pytest

import acclimate

ROOT = Path(acclimate.__file__).parent

SHARED = {"errors", "extras"}
BASE = SHARED | {"images", "models", "store"}
JOBS = {"drift", "incremental", "federated"}
EDGES = {"report", "server", "demo", "bench", "cli", "__main__"}
# The parts that each part may import. Benchmarks measure the jobs' own pieces; other edges go through api.
ALLOWED = {
    "errors": set(),
    "extras": {"errors"},
    "store": SHARED,
    "images": SHARED,
    "models": SHARED | {"images", "store"},
    "engines": SHARED | {"models"},
    **dict.fromkeys(JOBS, SHARED | {"images", "models", "engines"}),
    "api": BASE | JOBS,
    "__init__": {"errors", "api"},
    "report": BASE | {"api"},
    "server": BASE | {"api", "report"},
    "demo": BASE | {"api", "report"},
    "bench": BASE | JOBS | {"api", "report", "server"},
    "cli": BASE | {"api", "report", "server", "demo", "bench"},
    "__main__": {"cli"},
}

FILES = {"io", "os", "pathlib", "shutil", "tempfile", "subprocess", "socket", "safetensors", "PIL"}
SHOWING = {"typer", "click", "rich", "matplotlib", "jinja2", "fastapi", "starlette", "uvicorn"}
# What the jobs may take from below: nothing that reads or fetches a file.
ON_TENSORS = {"on_device", "random_crops", "views"}
LOADERS = {"backbones", "checkpoint", "clip", "factory", "from_timm", "from_transformers", "hub", "sources"}


@functools.cache
def nodes(part):
    """(file, node) for all of a part's code."""
    files = [*(ROOT / part).rglob("*.py"), *ROOT.glob(f"{part}.py")]
    trees = {file.relative_to(ROOT): ast.parse(file.read_bytes()) for file in files}
    return [(file, node) for file, tree in trees.items() for node in ast.walk(tree)]


def imports(*parts):
    """(file, full dotted name) for each import, those in functions and for types included."""
    for file, node in (each for part in parts for each in nodes(part)):
        if isinstance(node, ast.Import):
            yield from ((str(file), each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from ((str(file), f"{node.module}.{each.name}") for each in node.names)


def libraries(parts, wanted):
    return [(file, name) for file, name in imports(*parts) if name.split(".")[0] in wanted]


def calls(parts, wanted):
    found = ((file, node) for part in parts for file, node in nodes(part) if isinstance(node, ast.Call))
    return [(f"{file}:{node.lineno}", node) for file, node in found if ast.unparse(node.func) in wanted]


def test_every_part_has_a_layer():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")} == {*ALLOWED}


@pytest.mark.parametrize("part", sorted(ALLOWED))
def test_imports_point_down(part):
    allowed = ALLOWED[part] | {part, "__version__"}
    if part in EDGES:
        allowed |= {"", *acclimate.__all__}
    listed = {f"acclimate.{job}.METHODS" for job in JOBS if part == "cli"}  # for --help
    own = [(file, name) for file, name in libraries([part], {"acclimate"}) if name not in listed]
    assert [(file, name) for file, name in own if f"{name}.".split(".")[1] not in allowed] == []


def test_the_jobs_touch_no_file():
    assert libraries(JOBS, FILES) == calls(JOBS, {"open", "torch.save", "torch.load"}) == []
    for file, name in libraries(JOBS, {"acclimate"}):
        part, module, *_ = f"{name}.".split(".")[1:]
        assert part != "images" or module in ON_TENSORS, file
        assert part != "models" or module not in LOADERS, file


def test_only_the_edges_show_anything():
    below = ALLOWED.keys() - EDGES
    assert libraries(below, SHOWING) == libraries(JOBS, {"logging", "warnings"}) == []
    assert calls(below, {"print", "sys.stdout.write", "sys.stderr.write"}) == []


def test_the_edges_hold_no_mathematics():
    assert libraries({"cli", "server", "report"}, {"torch", "timm", "torchvision"}) == []


def test_private_names_stay_in_their_part():
    for part in ALLOWED:
        for file, name in libraries([part], {"acclimate"}):
            assert "._" not in name.replace(".__version__", "") or name.split(".")[1] == part, file


def test_nothing_is_unpickled():
    assert libraries(ALLOWED, {"pickle", "shelve", "joblib", "dill"}) == calls(ALLOWED, {"torch.save"}) == []
    for place, call in calls(ALLOWED, {"torch.load"}):
        assert "weights_only=True" in ast.unparse(call), place


def test_the_public_names_are_few():
    public = {"AcclimateError", "Learner", "Site", "__version__", "adapt", "init", "load"}
    assert set(acclimate.__all__) == set(dir(acclimate)) == public
    assert all(hasattr(acclimate, name) for name in public)
