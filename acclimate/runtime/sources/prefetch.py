"""Decodes frames on other threads, ahead of the engine, and hands them over in order."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from acclimate.errors import InputError
from acclimate.graph.structure import Array
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.sources.files import PendingFrame, Place

Decoded = tuple[Place, Array | InputError]


def decoded_batches(
    frames: Iterable[PendingFrame], batch_size: int, batches_ahead: int = 2
) -> Generator[list[Decoded], None, None]:
    pending = iter(frames)
    # A video can only be read in order, by one thread. Stills, and resizing, spread over many.
    reader = ThreadPoolExecutor(1, "acclimate-read")
    decoders = ThreadPoolExecutor(min(usable_cores(), 16), "acclimate-decode")

    def next_batch() -> list[Decoded]:
        return list(decoders.map(decode, islice(pending, batch_size)))

    ahead: deque[Future[list[Decoded]]] = deque()
    try:
        ahead.extend(reader.submit(next_batch) for _ in range(batches_ahead))
        while batch := ahead.popleft().result():
            ahead.append(reader.submit(next_batch))
            yield batch
    finally:
        reader.shutdown(cancel_futures=True)
        decoders.shutdown()


def decode(frame: PendingFrame) -> Decoded:
    try:
        return frame.place, frame.load()
    except InputError as error:
        return frame.place, error
