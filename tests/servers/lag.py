"""`pytest --lagging` makes every controller late, to bring out a test which does not wait for one.

The real scheduler and controller manager are paused for most of the time, and the stand-ins poll seldom.
"""

import os
import signal
import time

from tests.servers.control_plane import ControlPlane
from tests.servers.pollers import Poller

LAG_SECONDS, RUNNING_SECONDS = 0.6, 0.2


class _Pauses(Poller):
    """Keeps pausing a process that the tests have started."""

    def __init__(self, process):
        super().__init__(0)
        self._every_seconds, self._pid = RUNNING_SECONDS, process.pid

    def poll(self):
        os.kill(self._pid, signal.SIGSTOP)
        time.sleep(LAG_SECONDS)
        os.kill(self._pid, signal.SIGCONT)


def make_controllers_lag(patch):
    start, init = ControlPlane._start, Poller.__init__

    def start_lagging(control_plane, name, *arguments):
        process = start(control_plane, name, *arguments)
        if name in ("kube-scheduler", "kube-controller-manager"):
            control_plane._cleanup.enter_context(_Pauses(process))
        return process

    patch.setattr(ControlPlane, "_start", start_lagging)
    patch.setattr(
        Poller, "__init__", lambda poller, every_seconds: init(poller, max(every_seconds, LAG_SECONDS))
    )
