"""Which of a run's sources belong together as one camera."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError
from acclimate.runtime.sources.addresses import Address, Location, parse_address
from acclimate.runtime.sources.files import PendingFrame, Source, is_media, is_video
from acclimate.runtime.sources.names import RenamedCamera, state_key
from acclimate.runtime.sources.regions import Regions


@dataclass(frozen=True)
class Stream:
    """A live source, a folder, a video, or the stills that were named in a row."""

    name: str
    addresses: tuple[Address, ...]
    done: int = 0  # frames that an earlier worker has served
    regions: Regions | None = None

    @property
    def is_live(self) -> bool:
        return self.addresses[0].kind != "path"

    @cached_property
    def sources(self) -> list[Source]:
        return [] if self.is_live else [Source(address) for address in self.addresses]

    def check(self) -> None:
        """Raises if it can't be read on this machine."""
        if not self.sources:
            from acclimate.runtime.sources.capture import check_available

            check_available(self.addresses[0])

    def frames(self, preprocessing: Preprocessing) -> Iterator[PendingFrame]:
        every = (
            frame for source in self.sources for frame in source.frames(preprocessing, self.regions)
        )
        return islice(every, self.done, None)

    def frame_count(self) -> int | None:
        counts = [source.frame_count() or 0 for source in self.sources]
        return sum(counts) if counts and all(counts) else None


def streams(locations: Iterable[Location | Stream], regions: Regions | None = None) -> list[Stream]:
    """`regions` go to each that has none. It opens nothing: the files may be another machine's."""
    found: list[Stream] = []
    parsed = (item if isinstance(item, Stream) else parse_address(item) for item in locations)
    for are_stills, run in groupby(parsed, _is_still):
        items = list(run)
        if are_stills:
            found.append(Stream("stills", tuple(a for a in items if isinstance(a, Address))))
        else:
            found += [a if isinstance(a, Stream) else _alone(a) for a in items]
    uses = Counter(state_key(stream.name) for stream in found)
    if repeated := next((s.name for s in found if s.is_live and uses[state_key(s.name)] > 1), None):
        raise InputError(f"two sources are called {repeated}: give each a name, as NAME=SOURCE")
    return [replace(s, regions=regions) if regions and not s.regions else s for s in found]


def _alone(address: Address) -> Stream:
    if address.former_name is None:
        return Stream(address.name, (address,))
    name = RenamedCamera(address.name)
    name.former = address.former_name
    return Stream(name, (address,))


def _is_still(item: Address | Stream) -> bool:
    if isinstance(item, Stream) or item.kind != "path" or is_video(item.target):
        return False
    path = Path(item.target)
    return not path.is_dir() and (is_media(item.target) or path.exists())
