"""Which tests a holder's growth belongs to."""

from collections.abc import Iterable, Mapping

from pytest_torchguard.memory.totals import Gain, Shares, Totals
from pytest_torchguard.model import Owner, grouped


def explain(
    totals: Totals, size: int, gains: Iterable[Gain], earlier: Iterable[Gain] = (), variable: str = ""
) -> Shares:
    """Share out what one holder has gained, among those of these gains that have no other holder.

    Of the functions that have just grown, one that has filled it before comes first, and then the nearest in size.
    Between two that are about as near, the one that names the holder's `variable` wins.
    """
    by_function = grouped((gain for gain in gains if gain.most_unexplained), lambda gain: gain.function)
    before, shares = {gain.function for gain in earlier}, Shares()

    def distance(same: list[Gain]) -> tuple[bool, bool, bool, float]:
        least, most = sum(gain.unexplained for gain in same), sum(gain.most_unexplained for gain in same)
        off_by = min(abs(size - least), abs(size - most)) - (size / 4 if variable in same[0].names else 0)
        function = same[0].function
        return totals.risen.keys().isdisjoint(same), function not in before, function in totals.garbage, off_by

    left = size
    for same in sorted(by_function.values(), key=distance):
        if shares and same[0].function in totals.garbage:
            continue
        # Only the likeliest function gets back what was taken off it.
        room = {gain: gain.unexplained if shares else gain.most_unexplained for gain in same}
        if whole := sum(room.values()):
            shares.update({gain: each * min(left, whole) // whole for gain, each in room.items()})
        if whole >= size * 3 / 4 or (left := left - whole) <= 0:  # any rest is an error of measurement
            break
    wrongly_taken = {gain: max(0, share - gain.unexplained) for gain, share in shares.items()}
    for gain, share in shares.items():
        totals.change(gain, size=wrongly_taken[gain], explained=share)
    totals.give_back(sum(wrongly_taken.values()), unexplained_only=True)
    return +shares


def lasting(totals: Totals, shares: Mapping[Gain, int], threshold: int) -> dict[str, dict[Owner, int]]:
    """By function, less those that only warm up: a few cases keep a little each, and most then keep none."""
    sizes = {}
    for function in dict.fromkeys(gain.function for gain in shares):
        cases = totals.cases[function]
        own = [shares.get(gain, 0) for gain in cases]
        whole, is_gradual = sum(own), max(own) <= threshold
        growing = sum(size > whole / len(own) / 4 for size in own) if is_gradual else 0
        if growing > 2 and sum(own[len(own) * 2 // 5 :]) < whole / 10:
            continue
        if growing > len(own) * 2 / 3:
            own = [whole // len(own)] * len(own)  # they all grow, but an allocator takes pages in larger steps
        sizes[function] = {gain.owner: size for gain, size in zip(cases, own, strict=True) if size}
    return sizes
