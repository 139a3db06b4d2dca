"""Columns found by name."""

from collections.abc import Sequence


def match_columns(names: Sequence[str], expected: Sequence[str]) -> list[int]:
    """The index of each `expected` name. Letter case and outer spaces matter only if they distinguish columns."""
    names, normalised = list(names), [name.strip().casefold() for name in names]
    if names == list(expected):
        return list(range(len(names)))
    indices = []
    for name in expected:
        candidates, key = (names, name) if name in names else (normalised, name.strip().casefold())
        if candidates.count(key) != 1:
            problem = "no column" if key not in candidates else "more than one column"
            raise ValueError(f"there is {problem} named {name!r}; the columns are {names}")
        indices.append(candidates.index(key))
    return indices
