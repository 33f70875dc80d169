"""Stands in for the image: the product, runnable by a user who owns none of it.

Under root, commands drop to an unused UID. That user may be unable to enter the folders that hold the
interpreter or the libraries, so those are copied. No permission outside the folder given is changed.
"""

import compileall
import os
import pwd
import shutil
import stat
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("collectors", "dashboards", "models", "recommender")


class Image:
    """`env` and `user` are arguments for Popen; `recommend` and `python` are on that PATH."""

    def __init__(self, folder):
        self.uid = _unused_uid() if os.getuid() == 0 else os.getuid()
        self.user = {"user": self.uid, "group": self.uid, "extra_groups": []} if os.getuid() == 0 else {}
        self._folder = folder
        folder.chmod(0o755)
        for package in PACKAGES:
            shutil.copytree(ROOT / package, folder / "product" / package)
        compileall.compile_dir(folder / "product", quiet=1)  # as pip does; the user cannot write there
        libraries = self.reachable(Path(pytest.__file__).parents[1])
        home, python = self._interpreter()
        (folder / "bin").mkdir()
        launch = "-P -c 'from recommender.cli.main import main; raise SystemExit(main())'"
        for name, arguments in {"python": "", "recommend": launch}.items():
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{python}" {arguments} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        self.env = {
            "PATH": f"{folder}/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "PYTHONHOME": str(home),
            "PYTHONPATH": f"{folder}/product:{libraries}",
            "PYTHONDONTWRITEBYTECODE": "1",
            "LD_LIBRARY_PATH": f"{home}/lib",
        }

    def reachable(self, path):
        """The file or folder itself if the user can get to it, else a copy."""
        if self._can_enter(path):
            return path
        copy = self._folder / path.name
        if path.is_dir():
            shutil.copytree(path, copy, copy_function=_link_or_copy)
        elif not copy.exists():
            shutil.copy(path, copy)
        return copy

    def own(self, path):
        if self.user:
            os.chown(path, self.uid, self.uid)

    def _can_enter(self, path):
        return not self.user or all(parent.stat().st_mode & stat.S_IXOTH for parent in path.resolve().parents)

    def _interpreter(self):
        home, python = Path(sys.base_prefix), Path(sys.executable).resolve()
        if self._can_enter(python):
            return home, python
        copy, library = self._folder / "python", Path(sysconfig.get_path("stdlib"))
        spare = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-[12].pyc")
        shutil.copytree(library, copy / library.relative_to(home), ignore=spare, copy_function=_link_or_copy)
        for shared in (home / "lib").glob("*.so*"):
            shutil.copy(shared, copy / "lib")
        return copy, Path(shutil.copy(python, copy))


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _unused_uid():
    taken = {user.pw_uid for user in pwd.getpwall()}
    return next(uid for uid in range(61_234, 65_000) if uid not in taken)
