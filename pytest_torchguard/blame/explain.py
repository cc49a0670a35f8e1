"""Explaining the errors that appear far from their cause."""

from __future__ import annotations

import collections
import re
import traceback
from collections.abc import Callable, Iterator

from pytest_torchguard.blame.ledger import Ledger
from pytest_torchguard.model import counted, in_bytes
from pytest_torchguard.system.errors import chain_of
from pytest_torchguard.system.limits import descriptor_limit, shared_memory_capacity
from pytest_torchguard.trackers.base import Facts, Suspect
from pytest_torchguard.trackers.makers import LOADER

_SHOWN = 3


class _Inquiry:
    """The lines that explain each error. The first says what it means; the rest name the cause."""

    def __init__(self, ledger: Ledger, text: str) -> None:
        self._ledger = ledger
        self._text = text

    def _about(self, kind: str, *subjects: str) -> list[tuple[Suspect, Facts]]:
        """The latest first."""
        suspects = [suspect for suspect in reversed(self._ledger.known()) if suspect.kind == kind]
        described = ((suspect, self._ledger.describe(suspect)) for suspect in suspects)
        return [(s, facts) for s, facts in described if facts and (not subjects or facts.subject in subjects)]

    def _owner(self, suspect: Suspect) -> str:
        owner = suspect.birth.tenure.owner
        if suspect.birth.tenure is self._ledger.scene.current:
            return "this test"
        if owner.type == "collection":
            return owner.name if owner.name.startswith("import ") else f"the import of {owner.name}"
        return owner.name if owner.type == "test" else f"{owner.type} {owner.name}"

    def _line(self, suspect: Suspect) -> str:
        origin = self._ledger.scene.sources.origin(suspect.birth.stack)
        return f"{origin.file}:{origin.line} in {origin.function}" if origin else ""

    def _by(self, suspect: Suspect) -> str:
        line = self._line(suspect)
        return self._owner(suspect) + (f", at {line}" if line else "")

    def dead_worker(self) -> Iterator[str]:
        yield "A DataLoader worker went away while the loader still needed it."
        deaths = self._about("teardown", "worker_died")
        named = set(re.findall(r"\d+", " ".join(re.findall(r"pid(?:\(s\))? ([\d, ]+)", self._text))))
        if named:
            deaths = [(death, facts) for death, facts in deaths if facts.summary.split()[1] in named]
        for death, facts in deaths[: _SHOWN if named else 1]:
            yield f"During {self._owner(death)}, {facts.summary}."
            if line := self._line(death):
                yield f"It was stopped at {line}."
        if not deaths:
            yield "Look for code that stops a worker, such as a __del__ of a copied wrapper, or an OOM kill."

    def _biggest(self, *kinds: str) -> Iterator[str]:
        holdings: dict[str, list[Suspect]] = collections.defaultdict(list)
        for suspect in self._ledger.alive(s for s in self._ledger.known() if s.kind in kinds):
            holdings[self._owner(suspect)].append(suspect)

        def size(suspects: list[Suspect]) -> int:
            return sum(facts.size for facts in map(self._ledger.describe, suspects) if facts)

        by_size = kinds == ("shm",)
        ranked = sorted(holdings.values(), key=lambda held: (by_size and size(held), len(held)), reverse=True)
        for held in ranked[:_SHOWN]:
            line = collections.Counter(map(self._line, held)).most_common(1)[0][0]
            amount = counted(len(held), "shared object" if by_size else "descriptor")
            amount += f" ({in_bytes(size(held))})" if by_size and size(held) else ""
            yield f"{self._owner(held[0])} holds {amount}" + (f", most from {line}." if line else ".")

    def no_descriptors(self) -> Iterator[str]:
        limit = descriptor_limit()
        yield f"The process ran out of descriptors: the limit is {limit}. A kept shared tensor takes one too."
        yield from self._biggest("fd", "shm")

    def no_shared_memory(self) -> Iterator[str]:
        capacity = shared_memory_capacity()
        limit = f": /dev/shm holds {in_bytes(capacity)}" if capacity else ""
        yield f"Shared memory ran out{limit}. In Docker, raise --shm-size."
        yield from self._biggest("shm")

    def broken_checkpoint(self) -> Iterator[str]:
        yield "The file's writer had not finished, was killed, or raced with another."
        for save, facts in [each for each in self._about("checkpoint") if each[0].alive()][:_SHOWN]:
            yield f"{facts.summary[0].upper()}{facts.summary[1:]}: {self._by(save)}."

    def forked_after_cuda(self) -> Iterator[str]:
        yield "A process that has started CUDA can't use it in a forked child. Use the spawn start method."
        for context, _ in self._about("cuda", "context")[-1:]:
            yield f"The CUDA context was made by {self._by(context)}."

    def inherited_iterator(self) -> Iterator[str]:
        yield "A forked child inherited a live DataLoader iterator, and tried to stop workers that are not its own."
        loaders = {
            suspect.birth.whole: suspect
            for suspect in self._ledger.known()
            if suspect.kind == "process" and suspect.birth.whole and suspect.birth.whole.maker is LOADER
        }
        for worker in [worker for loader, worker in loaders.items() if loader.running()][:_SHOWN]:
            yield f"An iterator is alive that was started by {self._by(worker)}."

    def second_group(self) -> Iterator[str]:
        yield "There can be one default process group at a time. Call destroy_process_group() when done."
        for group, _ in self._about("distributed"):
            if group.alive():
                yield f"The present one was made by {self._by(group)}."

    def port_in_use(self) -> Iterator[str]:
        yield "Something still listens on this port."
        numbers = set(re.findall(r"\d+", self._text))
        sockets = [(s, facts) for s, facts in self._about("fd") if facts.noun == "socket" and s.alive()]
        named = [(s, facts) for s, facts in sockets if facts.name.rpartition(":")[2] in numbers]
        lines = (f"{facts.name} is held by {self._by(s)}." for s, facts in named or sockets if ":" in facts.name)
        yield from list(dict.fromkeys(lines))[:_SHOWN]


_Explanation = Callable[[_Inquiry], Iterator[str]]
_ERRORS: tuple[tuple[str, _Explanation], ...] = (
    (r"Too many open files|received 0 items of ancdata", _Inquiry.no_descriptors),
    (
        r"(?i)bus error|(shared memory|/torch_|/psm_|/dev/shm).*No space left|unable to write to file </torch_",
        _Inquiry.no_shared_memory,
    ),
    (r"Cannot re-initialize CUDA in forked subprocess", _Inquiry.forked_after_cuda),
    (r"can only test a child process", _Inquiry.inherited_iterator),
    (r"DataLoader worker .*(exited unexpectedly|is killed by signal)|<lost batch>", _Inquiry.dead_worker),
    (r"failed finding central directory", _Inquiry.broken_checkpoint),
    (r"default process group twice", _Inquiry.second_group),
    (r"(?i)address already in use", _Inquiry.port_in_use),
)


def _text_of(error: BaseException) -> str:
    """The messages of an error and of all that led to it."""
    messages = []
    for link in chain_of(error):
        messages += traceback.format_exception_only(type(link), link)
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(link.__traceback__)}
        if isinstance(link, (ConnectionError, FileNotFoundError, EOFError)) and "rebuild_storage_fd" in functions:
            messages.append("<lost batch>")
    return "\n".join(messages)


def explain(error: BaseException, stderr: str, ledger: Ledger) -> list[str]:
    """`stderr` is the test's captured output, where a child process's error ends up."""
    for text in _text_of(error), stderr:
        for pattern, explanation in _ERRORS:
            if re.search(pattern, text):
                ledger.poll()
                return list(explanation(_Inquiry(ledger, text)))
    return []
