"""One object is one finding: grouping suspects into the things that a user would name."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from pytest_torchguard.blame.heap import reached
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles
from pytest_torchguard.trackers.base import Rank, Suspect
from pytest_torchguard.trackers.births import Whole
from pytest_torchguard.trackers.makers import LOADER


@dataclass(eq=False)
class Bundle:
    parts: list[Suspect]
    whole: Whole | None = None
    #: The parts that are a loader's prefetched batches.
    batches: list[Suspect] = field(default_factory=list)

    @property
    def leads(self) -> list[Suspect]:
        rank = min(part.rank for part in self.parts)
        return [part for part in self.parts if part.rank == rank]

    @property
    def lead(self) -> Suspect:
        return min(self.parts, key=lambda part: part.rank)

    @property
    def kind(self) -> str:
        lead = self.lead
        return self.whole.maker.kind if self.whole and lead.rank is Rank.PROCESS else lead.kind

    @property
    def is_spent(self) -> bool:
        """A pool or loader that was properly stopped. The pipes that it keeps until it is dropped are its own."""
        whole = self.whole
        stopped = whole is not None and whole.maker.keeps_pipes and whole.ref() is not None and not whole.running()
        return stopped and self.lead.rank >= Rank.MEMORY

    @property
    def waits_for_close(self) -> bool:
        """Whether it goes on until it is told to stop, which its own threads will never do."""
        whole = self.whole
        if whole is None:
            return False
        return whole.running() or (whole.maker.outlives_its_object and self.lead.rank is Rank.THREAD)

    def handles(self) -> set[Hashable]:
        if self.whole and (instance := self.whole.ref()) is not None:
            # Holding a segment's name is enough to unlink it.
            return {id(instance), *(h for part in self.leads for h in part.handles() if _is_a(h, "name"))}
        return {handle for part in self.leads if part.held for handle in part.handles()}


def _is_a(handle: Hashable, sort: str) -> bool:
    return isinstance(handle, tuple) and handle[0] == sort


def bundle(suspects: list[Suspect]) -> list[Bundle]:
    objects = [Bundle([suspect]) for suspect in suspects if suspect.rank is Rank.OBJECT]
    wholes: dict[Whole, Bundle] = {}
    loose: list[Bundle] = []
    for suspect in suspects:
        if suspect.rank is Rank.OBJECT:
            continue
        if claimant := next((each for each in objects if each.parts[0].claims(suspect)), None):
            claimant.parts.append(suspect)
        elif whole := suspect.birth.whole:
            wholes.setdefault(whole, Bundle([], whole)).parts.append(suspect)
        else:
            loose.append(Bundle([suspect]))
    for loader in wholes.values():
        if loader.whole and loader.whole.maker is LOADER:
            loose = _claim_batches(loader, loader.whole, loose)
    return [*objects, *wholes.values(), *loose]


def _claim_batches(loader: Bundle, whole: Whole, loose: list[Bundle]) -> list[Bundle]:
    """Batches that arrived early wait inside the iterator. Returns the bundles that are not such."""
    tensors = [each for each in loose if each.lead.rank is Rank.MEMORY]
    waiting = [whole.attributes().get(name) for name in ("_task_info", "_data_queue", "_dataset")]
    claimed = set(held_by(waiting, tensors, None))
    loader.batches = [each.lead for each in tensors if each in claimed]
    loader.parts += loader.batches
    return [each for each in loose if each not in claimed]


def held_by(roots: Iterable[object], bundles: list[Bundle], sources: SourceFiles | None) -> list[Bundle]:
    """The bundles that can be reached from these roots."""
    handles = {each: each.handles() for each in bundles}
    # Small numbers are everywhere. One counts only if the roots also hold the code that obtained it.
    code = {
        each: {
            ("code", file, function)
            for file, _, function in each.lead.birth.stack
            if sources and sources.code_origin(file) is not CodeOrigin.PLATFORM
        }
        for each in bundles
        if any(_is_a(handle, "number") for handle in handles[each])
    }
    found = reached(roots, set().union(*handles.values(), *code.values()))
    return [
        each
        for each in bundles
        if any(not _is_a(handle, "number") or code[each] & found for handle in handles[each] & found)
    ]
