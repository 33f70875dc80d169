"""The product works once installed, from a wheel or a git URL, next to someone else's `models` package."""

import contextlib
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zlib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from recommender.cli.main import COMMANDS
from tests.deploy.browser import text_of
from tests.servers.processes import direct_session, free_port, wait_for

ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def files_in(folder):
    """Returns the checksum of each of the product's files, by its path."""
    paths = (path for package in PACKAGES for path in (folder / package).rglob("*"))
    files = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder): zlib.crc32(path.read_bytes()) for path in files}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree's product."""
    folder = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@invalid")
    for words in (["init"], ["add", "."], ["commit", "--message=test"]):
        run(*git, *words, env={"PATH": os.environ["PATH"]})
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, source, tmp_path_factory):
    """A new environment that holds the product. It borrows this one's libraries, but not its checkout."""
    folder, pip = tmp_path_factory.mktemp(request.param), (sys.executable, "-m", "pip")
    quick = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
    wanted = f"git+{source.as_uri()}"
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
        (wanted,) = folder.glob("*.whl")  # built from the source archive, so that is whole too
    venv.create(folder, symlinks=True)
    libraries = next(folder.glob("lib/*/site-packages"))
    (libraries / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    run(*pip, "--python", folder / "bin/python", "install", *quick, "--ignore-installed", wanted, cwd=folder)
    return folder


@pytest.fixture
def elsewhere(tmp_path):
    """Popen's options for a working folder with decoys in it."""
    for package in PACKAGES:
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('a decoy was imported')")
    return {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "LANG": "C.UTF-8"}}


def test_the_lock_pins_every_dependency_within_its_range():
    lines = (line.partition("#")[0].strip() for line in (ROOT / "requirements.lock").read_text().splitlines())
    pins = [Requirement(line) for line in lines if line]  # An index option or a path would not parse.
    assert [str(pin) for pin in pins if [bound.operator for bound in pin.specifier] != ["=="]] == []
    versions = {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins}
    project = PYPROJECT["project"]
    versions[project["name"]] = project["version"]  # An extra may include others.
    groups = (project["dependencies"], *project["optional-dependencies"].values())
    stale = [
        str(wanted)
        for wanted in (Requirement(text) for group in groups for text in group)
        if not (version := versions.get(canonicalize_name(wanted.name))) or version not in wanted.specifier
    ]
    assert stale == [], "run `make lock`"


def test_every_file_of_the_product_is_installed(installed, source):
    assert Path("models/devices/gpus.toml") in files_in(source)
    assert files_in(next(installed.glob("lib/*/site-packages"))) == files_in(source)


def test_the_demo_runs_from_another_folder(installed, elsewhere):
    page = run(installed / "bin/recommend", "--demo", "-n", "ml0", "-o", "html", **elsewhere).stdout
    assert "synthetic" in page.lower()
    assert "ml0" in page


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)  # Both ways install the same bytes.
def test_the_dashboard_runs_from_another_folder(installed, elsewhere):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [installed / "bin/recommend", "dashboard", "--demo", "-n", "ml0"]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen([*command, f"--port={port}"], **elsewhere))
        stack.callback(server.terminate)

        def answers():
            assert server.poll() is None
            with contextlib.suppress(OSError), direct_session() as session:
                return session.get(f"{url}/_stcore/health", timeout=30).ok

        wait_for(answers, "the dashboard", 240)
        assert "GPU-hours" in text_of(url, "GPU-hours")


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=["report", *COMMANDS])
def test_each_command_has_its_own_help(recommend, command):
    result = recommend(*command, "--help")
    assert (result.code, result.stderr) == (0, "")
    assert result.stdout.startswith(" ".join(["usage: recommend", *command]))


def test_the_installed_script_loads_no_heavy_library_for_help(recommend):
    """tests/recommender/test_output_streams.py checks the same for each command, in one interpreter."""
    result = recommend("--help", env={"PYTHONPROFILEIMPORTTIME": 1})
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.code, "pydantic" in loaded) == (0, True)
    assert not loaded & {"pandas", "scipy", "kubernetes", "streamlit"}
