"""The thread behind a stand-in for a controller."""

import threading


class Poller:
    """Calls `poll` until the `with` block ends. An error in the thread is raised then."""

    def __init__(self, every_seconds):
        self._every_seconds = every_seconds
        self._error = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        if self._error:
            raise self._error

    def poll(self):
        raise NotImplementedError

    def _run(self):
        try:
            while not self._stopping.wait(self._every_seconds):
                self.poll()
        except Exception as error:
            self._error = error
