"""What a kind of leak has to provide. Each module in `kinds/` defines one `Kind`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from pytest_torchguard.model import Severity
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import Explanation, Failure
from pytest_torchguard.tracking.tracked import CompositeType, Tracked


class Tracker:
    """Notices new resources. A subclass's constructor notes what exists already, and patches the creating calls."""

    def __init__(self, context: TrackerContext) -> None:
        self.context = context

    def poll(self) -> Iterable[Tracked]:
        """What has appeared since the last poll. This runs twice a test, so finding nothing must be cheap."""
        return ()

    def search(self) -> Iterable[Tracked]:
        """All of its kind that no poll can see, for `assert_steady`. One resource is the same object each time."""
        return ()

    def end_search(self) -> None:
        """The tests' own code is about to run again, after a `search` or that of a `Hint`."""

    def level(self) -> int:
        """The live total for the timeline. Only asked if the kind has a `timeline_title`."""
        return 0


@dataclass(frozen=True)
class Kind:
    name: str
    tracker: type[Tracker] = Tracker
    #: The tracker starts once the tests have imported this module.
    module: str = "sys"
    #: Other kinds whose trackers this one relies on. Those run even if the user has switched their kinds off.
    uses: tuple[str, ...] = ()
    #: The fix for each `Description.subject`. Each names the call that releases the resource.
    advice: Mapping[str, str] = field(default_factory=dict)
    #: The verb before the creating line in a message, as in "opened at test_data.py:12".
    action: str = "made"
    #: If its resources have a fixed set of names, all of them, so that a misspelt rule can be refused.
    check_names: tuple[str, ...] = ()
    #: Whether a project can add to those names. A rule is then checked only after collection.
    takes_project_names: bool = False
    #: Whether a resource has the same name in every run, so that a suggested rule can use that name.
    stable_names: bool = False
    #: Whether its totals are in bytes. Otherwise they are counts.
    counts_bytes: bool = False
    #: If set, the HTML report draws its total after each test, under this title.
    timeline_title: str = ""
    #: The verdict when only the `self` of a plain test class keeps it. None is no finding.
    kept_on_self: Severity | None = None
    composites: tuple[CompositeType, ...] = ()
    explanations: tuple[Explanation, ...] = ()
    #: Lines for the report of any failed test, whatever its error, on what earlier owners have left behind.
    possible_causes: Callable[[Failure], Iterable[str]] = lambda failure: ()
