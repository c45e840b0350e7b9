"""Starting the command, and waiting for what it does."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from acclimate import MethodOptions

COMMAND = [str(Path(sys.executable).with_name("acclimate"))]
if not Path(COMMAND[0]).exists():  # a checkout that isn't installed
    COMMAND = [sys.executable, "-m", "acclimate"]

# An update after every eight frames, whatever they show.
EAGER = MethodOptions(guard=False, buffer_size=8, odp=False, confidence_gate=False)


def acclimate(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextmanager
def background(command, **options):
    """It is killed at the end of the block, so that a failed test leaves nothing running."""
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def started(*arguments, **options):
    """With Ctrl-C working, even if the tests run as a background job that ignores it."""
    return background(
        [*COMMAND, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def records(text):
    """Without a last line that is still being written."""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def written(folder, pattern="*.jsonl*"):
    return [record for path in folder.glob(pattern) for record in records(path.read_text())]


def eventually(condition, pause=0.02):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return result


def serve_until(classifier, frames, condition):
    def serve():
        predictions = classifier.predict_prepared(frames)
        return condition(predictions) and predictions

    return eventually(serve)


def announced_url(process):
    return next(line for line in process.stderr if "http://" in line).split()[-1]
