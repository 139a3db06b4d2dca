"""Linguistic variables (section 6.1): named terms in a feature's raw units, each a fuzzy receptive neuron."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from snn_torch.io.categories import Categories
from snn_torch.io.columns import match_columns
from snn_torch.settings.checks import check_choice, check_count, check_number

SHAPES = {
    "gaussian": ("centre", "width"),
    "triangular": ("a", "b", "c"),
    "trapezoidal": ("a", "b", "c", "d"),
    "category": ("code",),
}
CATEGORY_DISTANCE = 0.4  # between two categories, as a fraction of a numeric feature's range


@dataclass(frozen=True)
class Term:
    """A membership function. Create one with `Term.gaussian`, `Term.triangular` or `Term.trapezoidal`."""

    shape: str
    points: tuple[float, ...]

    def __post_init__(self) -> None:
        check_choice("the shape", self.shape, SHAPES)
        names = SHAPES[self.shape]
        try:
            # float() also takes "1e3" and "inf", which YAML reads as text.
            points = () if isinstance(self.points, str) else tuple(map(float, self.points))
        except (TypeError, ValueError):
            points = ()
        if len(points) != len(names):
            raise ValueError(f"{self.shape} takes the numbers [{', '.join(names)}]; got {self.points!r}")
        object.__setattr__(self, "points", points)
        if self.shape == "category":
            return
        if self.shape == "gaussian":
            check_number("the centre", points[0], -math.inf)
            check_number("the width", points[1])
            return
        a, b, c, d = self.corners
        if not (a <= b <= c <= d and a < d):
            raise ValueError(f"the points must be in ascending order; got {list(points)}")

    @classmethod
    def gaussian(cls, centre: float, width: float) -> Self:
        """`width` is the standard deviation."""
        return cls("gaussian", (centre, width))

    @classmethod
    def triangular(cls, a: float, b: float, c: float) -> Self:
        """Rises from `a` to 1 at `b`, and falls to 0 at `c`."""
        return cls("triangular", (a, b, c))

    @classmethod
    def trapezoidal(cls, a: float, b: float, c: float, d: float) -> Self:
        """Rises from `a`, is 1 from `b` to `c`, and falls to 0 at `d`. With an infinite end it stays 1 on that side."""
        return cls("trapezoidal", (a, b, c, d))

    @property
    def corners(self) -> tuple[float, ...]:
        """The corners (a, b, c, d) of a trapezoid; b equals c for a triangle."""
        return (*self.points[:2], *self.points[-2:])


Variables = dict[str | int, dict[str, Term]]  # by a feature's name or index, and then by the term's name


def parse_variables(terms: Any) -> Variables | None:
    """From a YAML file's path, or a mapping whose terms are each a `Term` or `{shape: [numbers]}`."""
    if isinstance(terms, str | os.PathLike):
        try:
            return parse_variables(_read_yaml(Path(terms)))
        except ValueError as error:
            raise ValueError(f"{terms}: {error}") from None
    if terms is None:
        return None
    if not isinstance(terms, Mapping):
        raise ValueError(f"terms must be the path of a YAML file, or map features to their terms; got {terms!r}")
    return {
        _parse_feature_key(feature): _parse_variable(feature, terms_by_name) for feature, terms_by_name in terms.items()
    } or None


def index_variables(
    variables: Variables | None, feature_count: int, names: Sequence[str] | None = None
) -> Variables | None:
    """The variables keyed by feature index. Feature names are looked up in `names`."""
    indexed: Variables = {}
    for feature, terms_by_name in (variables or {}).items():
        if isinstance(feature, int):
            check_count("a feature's index in terms", feature, 0, feature_count - 1)
            index = feature
        elif names is None:
            raise ValueError(f"terms names the feature {feature!r}, but the columns have no names: give its index")
        else:
            try:
                (index,) = match_columns(names, [feature])
            except ValueError as error:
                raise ValueError(f"terms: {error}") from None
        if index in indexed:
            raise ValueError(f"terms describes the feature {feature!r} twice")
        indexed[index] = terms_by_name
    return indexed or None


def get_categories(variables: Variables | None) -> dict[Any, list[str]]:
    """The categories of each feature whose terms are categories."""
    return {
        feature: list(terms_by_name)
        for feature, terms_by_name in (variables or {}).items()
        if next(iter(terms_by_name.values())).shape == "category"
    }


def add_categories(indexed: Variables | None, categories: Categories) -> Variables | None:
    """With a term for each category. A feature that already has categories keeps them."""
    variables = dict(indexed or {})
    for feature, names in categories.items():
        if feature in variables and feature not in get_categories(variables):
            raise ValueError(f"feature {feature} is categorical, so it cannot have terms")
        variables.setdefault(feature, _create_category_terms(names))
    return variables or None


def _create_category_terms(names: Sequence[str]) -> dict[str, Term]:
    return {name: Term("category", (code,)) for code, name in enumerate(names)}


def serialise_variables(variables: Variables | None) -> list[Any] | None:
    """A list of pairs, which keeps order and integer keys in files. `parse_variables` takes `dict(pairs)`."""
    if variables is None:
        return None
    return [
        [feature, {name: {term.shape: list(term.points)} for name, term in terms_by_name.items()}]
        for feature, terms_by_name in variables.items()
    ]


def _parse_feature_key(key: Any) -> str | int:
    if isinstance(key, str):
        return key
    if not isinstance(key, Integral) or isinstance(key, bool):
        raise ValueError(f"a feature in terms must be a column's name or index; got {key!r}")
    return int(key)


def _parse_variable(feature: Any, terms_by_name: Any) -> dict[str, Term]:
    count_error = ValueError(f"feature {feature!r} needs 2 to 256 terms, each as NAME: {{SHAPE: [NUMBERS]}}")
    if not isinstance(terms_by_name, Mapping) or not 1 <= len(terms_by_name) <= 256:
        raise count_error
    variable = {}
    for name, term in terms_by_name.items():
        try:
            if not isinstance(term, Term) and (not isinstance(term, Mapping) or len(term) != 1):
                raise ValueError(f"expected {{SHAPE: [NUMBERS]}}; got {term!r}")
            variable[str(name)] = term if isinstance(term, Term) else Term(*next(iter(term.items())))
        except ValueError as error:
            raise ValueError(f"term {name!r} of feature {feature!r}: {error}") from None
    if any(term.shape == "category" for term in variable.values()):
        if variable != _create_category_terms(list(variable)):
            raise ValueError(f"the terms of feature {feature!r} must all be categories, with codes from 0 in order")
    elif len(variable) < 2:
        raise count_error
    return variable


def _read_yaml(path: Path) -> dict[Any, Any]:
    import yaml  # most programs do not need it

    class Loader(yaml.SafeLoader):
        """Reads `off` and `on` as strings instead of booleans, and rejects duplicate keys."""

        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
            mapping = super().construct_mapping(node, deep)
            if len(mapping) < len(node.value):
                raise ValueError(f"a name is repeated in the block at line {node.start_mark.line + 1}")
            return mapping

    Loader.add_constructor("tag:yaml.org,2002:bool", Loader.construct_scalar)
    try:
        content = yaml.load(path.read_bytes(), Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"not readable as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict) or not content:
        raise ValueError("the file must map features to their terms")
    return content
