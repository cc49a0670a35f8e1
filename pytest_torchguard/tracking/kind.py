"""What a kind of leak has to provide. Each file or folder in `kinds/` defines one `Kind`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import Explanation, Failure
from pytest_torchguard.tracking.tracked import CompositeType, OwnerScope, Tracked


class Tracker:
    """Notices new resources.

    A subclass's constructor notes what exists already, and patches the creating calls, which then call `context.add`.
    """

    def __init__(self, context: TrackerContext) -> None:
        self.context = context

    def poll(self) -> Iterable[Tracked]:
        """What else has appeared since the last poll. This runs twice a test, so finding nothing must be cheap."""
        return ()

    def search(self) -> Iterable[Tracked]:
        """All of its kind that no poll can see, for `assert_steady`. One resource is the same object each time."""
        return ()

    def note_fixture(self, fixture: OwnerScope) -> None:
        """A wider fixture has been set up, or has been given some of this tracker's resources."""

    def likely_fixtures(self, left: list[Tracked], fixtures: list[OwnerScope]) -> dict[Tracked, OwnerScope]:
        """Which fixture each of these resources of its kind belongs to, although no handle leads there."""
        return {}

    def level(self) -> int:
        """The live total for the timeline. Only asked if the kind has a `timeline_title`."""
        return 0

    def reserved(self) -> int:
        """What the process has taken from the system for that total, if the timeline is to show that too."""
        return 0


class Kind(NamedTuple):
    name: str
    tracker: type[Tracker] = Tracker
    #: Other kinds whose trackers this one relies on. Those run even if the user has switched their kinds off.
    uses: tuple[str, ...] = ()
    #: The fix for each `Description.subject`. Each names the call that releases the resource.
    advice: Mapping[str, str] = {}
    #: The verb before the creating line in a message, as in "opened at test_data.py:12".
    action: str = "made"
    #: If its resources have a fixed set of names, this gives them all, so that a misspelt rule can be refused.
    check_names: Callable[[], Collection[str]] = tuple
    #: Whether a project can add to those names. A rule is then checked only after collection.
    takes_project_names: bool = False
    #: Whether a resource has the same name in every run, so that a suggested rule can use that name.
    stable_names: bool = False
    #: For a subject, a worse one whose baseline entry accepts it too.
    worse_subjects: Mapping[str, str] = {}
    #: Whether one owner's leak hides the same leak of the next, which then only seems clean.
    hides_repeats: bool = False
    #: Whether its totals are in bytes. Otherwise they are counts.
    counts_bytes: bool = False
    #: If set, the HTML report draws its total after each test, under this title.
    timeline_title: str = ""
    #: The verdict when only the `self` of a plain test class keeps it. None is no finding.
    kept_on_self: Literal["fail", "warn"] | None = None
    #: Whether clean-up undoes its notes too. Those of other kinds are unproven, so it leaves them alone.
    undoes_notes: bool = False
    #: When a guarded child checks it: also at its exit, only for the tasks of a long-lived one, or never.
    in_children: Literal["tasks and exit", "tasks", "never"] = "tasks and exit"
    #: Whether its tracker also sees what forks of its process do, so that they need none of their own.
    follows_forks: bool = False
    composites: tuple[CompositeType, ...] = ()
    explanations: tuple[Explanation, ...] = ()
    #: Lines for the report of any failed test, whatever its error, on what earlier owners have left behind.
    leads: Callable[[Failure], Iterable[str]] = lambda failure: ()
