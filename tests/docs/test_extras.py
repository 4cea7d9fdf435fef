"""A missing extra is named in one line, before any work, with a command that suits the installation."""

import json
import shlex
import sys
import tomllib
from importlib.metadata import Distribution

import pytest

from acclimate.extras import install_command
from docs import pages

EXTRAS = tomllib.loads((pages.ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
PIP = [sys.executable, "-m", "pip", "install"]
GIT = {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}
METADATA = """\
Name: acclimate
Requires-Dist: torch>=2.10
Requires-Dist: av>=14; extra == 'video'
Requires-Dist: fastapi>=0.115; extra == 'server'
Requires-Dist: uvicorn[standard]>=0.32; extra == "server"
"""

# The extra, the module that is taken away, and a command that needs it.
FEATURES = [
    ("demo", "sklearn", "demo"),
    ("bench", "imagecorruptions", "bench drift {model} {photos}"),
    ("bench", "sklearn", "bench incremental {photos}"),
    ("bench", "imagecorruptions", "bench federated {photos} --backbone {model}"),
    ("video", "av", "predict {model} {given}/a.mp4 --out rows.csv"),
    ("video", "av", "adapt {model} {given}/videos.csv --state state --out rows.csv"),
    ("server", "uvicorn", "serve {model} --state state --port 0"),
    ("server", "uvicorn", "bench serve {model} {photos}"),
    ("export", "onnxruntime", "export {model} model.onnx"),
    ("ray", "ray", "adapt {model} {photos} --streams --out rows.csv --ray nowhere"),
    ("flower", "flwr", "federate serve site --site north --keys keys"),
    ("flower", "flwr", "federate join site {photos} --credential north.credential"),
    ("transformers", "transformers", "predict {given}/vit {photos} --out rows.csv"),
    ("transformers", "transformers", "learn animals {photos} --backbone {given}/vit"),
]


@pytest.fixture
def command_for(tmp_path):
    """`command_for(origin)` is the command for the server, where direct_url.json holds `origin`."""

    def command(origin, installer="pip"):
        (record := tmp_path / "acclimate-0.1.0.dist-info").mkdir()
        (record / "METADATA").write_text(METADATA)
        (record / "INSTALLER").write_text(f"{installer}\n")
        if origin:
            (record / "direct_url.json").write_text(json.dumps(origin))
        return shlex.split(install_command("server", Distribution.at(record)))

    return command


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"dir_info": {}}, ["{path}[server]"]),
        ({"dir_info": {"editable": True}}, ["-e", "{path}[server]"]),
        ({"archive_info": {}}, ["{path}[server]"]),
    ],
    ids=["folder", "editable", "wheel"],
)
def test_a_local_origin_is_used_again(command_for, tmp_path, facts, expected):
    (path := tmp_path / "Bob's $HOME").touch()
    words = [each.format(path=path) for each in expected]
    assert command_for({"url": path.as_uri()} | facts) == [*PIP, *words]


def test_a_local_repository_gets_a_host_and_no_space(command_for, tmp_path):
    (path := tmp_path / "my code").mkdir()
    expected = f"acclimate[server] @ git+file://localhost{tmp_path}/my%20code@abc123"
    assert command_for({"url": f"file://{path}", "vcs_info": GIT}) == [*PIP, expected]


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "https://example.org/a.whl", "archive_info": {}}, "https://example.org/a.whl"),
        ({"url": "ssh://git@example.org/a.git", "vcs_info": GIT}, "git+ssh://git@example.org/a.git@abc123"),
        (
            {"url": "https://example.org/a.git", "vcs_info": GIT, "subdirectory": "lib"},
            "git+https://example.org/a.git@abc123#subdirectory=lib",
        ),
    ],
)
def test_a_remote_origin_is_used_again(command_for, origin, expected):
    assert command_for(origin) == [*PIP, f"acclimate[server] @ {expected}"]


@pytest.mark.parametrize(
    "origin",
    [
        None,
        {"url": "file:///no/longer/there.whl", "archive_info": {}},
        {"url": "https://user:secret@example.org/a.git", "vcs_info": GIT},
        {"url": "https://secret@example.org/a.git", "vcs_info": GIT},
        {"url": "https://example.org/a.whl?token=secret", "archive_info": {}},
    ],
)
def test_an_origin_that_is_unknown_gone_or_secret_gives_the_extras_own_packages(command_for, origin):
    assert command_for(origin) == [*PIP, "fastapi>=0.115", "uvicorn[standard]>=0.32"]


def test_an_environment_of_uv_gets_uv(command_for):
    assert command_for(None, "uv")[:5] == ["uv", "pip", "install", "--python", sys.executable]


def test_a_clone_that_was_never_installed_is_named():
    assert shlex.split(install_command("video", None)) == [*PIP, "-e", f"{pages.ROOT}[video]"]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("given")
    (root / "a.mp4").touch()
    (root / "videos.csv").write_text("path\na.mp4\n")
    (root / "vit").mkdir()
    (root / "vit/config.json").write_text('{"model_type": "vit"}')
    return root


@pytest.mark.parametrize(("extra", "module", "line"), FEATURES, ids=[each[2] for each in FEATURES])
def test_a_feature_names_its_extra_and_writes_nothing(
    extra, module, line, cli, timm_folder, photos, given, tmp_path, monkeypatch
):
    monkeypatch.setattr("acclimate.extras.find_spec", lambda name: None if name == module else name)
    words = [word.format(model=timm_folder, photos=photos, given=given) for word in line.split()]
    (message,) = cli(*words, status=2).stderr.splitlines()
    assert f"needs the '{extra}' extra. Run: " in message and "pip install" in message
    assert not list(tmp_path.iterdir())


def test_every_extra_is_tried_here_and_named_in_the_readme():
    extras = EXTRAS.keys() - {"test", "dev"}
    assert extras == {extra for extra, _, _ in FEATURES}
    assert extras <= {piece.content for piece in pages.inline("README.md") if piece.type == "code_inline"}
