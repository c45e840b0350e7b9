"""Where cameras' norm states are kept between runs."""

import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from acclimate.bundle.folder import Bundle
from acclimate.bundle.norm_state import NormState
from acclimate.bundle.saved_state import SUFFIX, encode_state, read_state
from acclimate.errors import StateError, first_line
from acclimate.files import make_folder, replace_file
from acclimate.runtime.sources.names import former_keys, state_key

# A GPU can publish ten states a second, which would wear out a memory card.
_SECONDS_BETWEEN_SAVES = 5
LOCK_FILE = ".lock"


class States:
    """Keeps nothing. A subclass says where states come from and go to."""

    def claim(self, camera: str) -> NormState | None:
        """The state for the camera to start from."""
        return None

    def keep(self, camera: str, state: NormState) -> None:
        """From any thread, without waiting."""

    def check(self) -> None:
        """Raises if a state couldn't be kept."""

    def close(self) -> None: ...


class StateFolder(States):
    """A file for each camera, which a thread of its own replaces whole."""

    def __init__(self, folder: str | os.PathLike[str], bundle: Bundle) -> None:
        from filelock import FileLock

        self._folder, self._bundle = Path(folder), bundle
        with self._errors():
            make_folder(self._folder)
            self._lock = FileLock(self._folder / LOCK_FILE, timeout=0, thread_local=False)
            try:
                self._lock.acquire()
            except TimeoutError:
                raise StateError(f"another run keeps its states in {folder}") from None
            for left_by_a_crash in self._folder.glob(f"*{SUFFIX}.????????.partial"):
                left_by_a_crash.unlink()
        self._unsaved: dict[str, NormState] = {}
        self._failure: StateError | None = None
        self._saving, self._changed = threading.Lock(), threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._save_often, name="acclimate-save", daemon=True)
        self._thread.start()

    def claim(self, camera: str) -> NormState | None:
        self._save()
        path = self._path(state_key(camera))
        if os.path.lexists(path):
            return read_state(path, self._bundle)
        with self._errors():
            former = next(filter(Path.exists, map(self._path, former_keys(camera))), None)
            if former is None:
                return None
            # The former name may hold a secret: move the file before an error can quote it, and
            # write its header again.
            former.rename(path)
        self._unsaved[camera] = state = read_state(path, self._bundle)
        self._save()
        return state

    def keep(self, camera: str, state: NormState) -> None:
        self._unsaved[camera] = state
        self._changed.set()

    def check(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise failure

    def close(self) -> None:
        self._closed.set()
        self._changed.set()
        self._thread.join()
        try:
            self._save()
            self.check()
        finally:
            self._lock.release()

    def _path(self, camera: str) -> Path:
        """A simple name is the file's. A digest tells apart those that had to be simplified."""
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", camera):
            digest = hashlib.sha256(camera.encode(errors="backslashreplace")).hexdigest()
            camera = f"{'-'.join(re.findall('[a-zA-Z0-9]+', camera))[-64:]}+{digest[:12]}"
        return self._folder / f"{camera}{SUFFIX}"

    def _save_often(self) -> None:
        while self._changed.wait() and not self._closed.is_set():
            self._changed.clear()
            try:
                self._save()
            except StateError as error:
                self._failure = error
            if self._closed.wait(_SECONDS_BETWEEN_SAVES):
                return

    def _save(self) -> None:
        with self._saving, self._errors():
            for camera in list(self._unsaved):
                content = encode_state(self._unsaved.pop(camera), self._bundle, camera)
                replace_file(self._path(state_key(camera)), content)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StateError(f"can't save states in {self._folder}: {first_line(error)}") from error


def open_states(where: str | os.PathLike[str] | States | None, bundle: Bundle) -> States:
    if isinstance(where, States):
        return where
    return States() if where is None else StateFolder(where, bundle)
