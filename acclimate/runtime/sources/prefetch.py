"""Decodes frames on other threads, ahead of the engine, and hands them over in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from acclimate.errors import InputError
from acclimate.graph.structure import Array
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.sources.files import PendingFrame, Place

Decoded = tuple[Place, Array | InputError]

# With regions, this many crops fill a batch. Smaller batches are cut side by side, up to as many.
_CROPS_AHEAD = 512


def decoded_batches(
    frames: Iterable[PendingFrame], batch_size: int, batches_ahead: int = 2
) -> Generator[list[Decoded], None, None]:
    """Batches of `batch_size` frames, or of fewer if they have very many regions."""
    batches, threads = _batched(frames, batch_size), min(usable_cores(), 16)
    # A video can only be read in order, by one thread. Stills, and resizing, spread over many.
    reader = ThreadPoolExecutor(1, "acclimate-read")
    decoders = ThreadPoolExecutor(threads, "acclimate-decode")
    depth = batches_ahead

    def start_batch() -> list[Future[Decoded]]:
        nonlocal depth
        started = []
        for frame in next(batches, ()):
            started.append(decoders.submit(decode, frame))
            if frame.regions:
                crops = batch_size * len(frame.regions.names)
                depth = max(batches_ahead, min(threads, _CROPS_AHEAD // crops))
        return started

    ahead: deque[Future[list[Future[Decoded]]]] = deque()
    try:
        ahead.extend(reader.submit(start_batch) for _ in range(depth))
        while batch := [frame.result() for frame in ahead.popleft().result()]:
            ahead.extend([reader.submit(start_batch) for _ in range(depth - len(ahead))])
            yield batch
    finally:
        reader.shutdown(cancel_futures=True)
        decoders.shutdown(cancel_futures=True)


def _batched(frames: Iterable[PendingFrame], size: int) -> Iterator[list[PendingFrame]]:
    batch = []
    for frame in frames:
        batch.append(frame)
        is_full = frame.regions and len(batch) * len(frame.regions.names) >= _CROPS_AHEAD
        if is_full or len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield batch


def decode(frame: PendingFrame) -> Decoded:
    try:
        return frame.place, frame.load()
    except InputError as error:
        return frame.place, error
