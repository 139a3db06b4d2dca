"""The configuration of a fit."""

from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Self

import numpy as np

from snn_torch.settings.checks import check_choice, check_count, check_number
from snn_torch.settings.records import Averaging, Coding, Head, Neighbourhood, Published, Synapses
from snn_torch.settings.terms import Variables, get_categories, parse_variables

COLOURS = ("none", "lab", "spectral")
MAX_CLUSTERS = 1024
MAX_AUTO_CLUSTERS = 30
RULE_TYPES: dict[str, type] = {"averaging": Averaging, "published": Published}
RECORD_TYPES: dict[str, type] = {
    "learning": Averaging,
    "neighbourhood": Neighbourhood,
    "head": Head,
    "encoder": Coding,
    "synapses": Synapses,
}


@dataclass(frozen=True)
class FitConfig:
    """The validated parameters of `SpikingClusterer`, which describes them, without `device` and `verbose`."""

    n_clusters: int | str = 8
    learning: Averaging | Published = field(default_factory=Averaging)
    neighbourhood: Neighbourhood = field(default_factory=Neighbourhood)
    head: Head = field(default_factory=Head)
    binding: bool | str = False  # images' default; the estimator and the commands pass "auto" for a table
    colour: str = "none"
    encoder: Coding = field(default_factory=Coding)
    synapses: Synapses = field(default_factory=Synapses)
    terms: Variables | None = None
    scale: str = "feature"
    feature_range: Any = None
    sample: int | str = "auto"
    batch_size: int | None = None
    n_init: int | str = "auto"
    max_epochs: int = 50
    tol: float = 1e-3
    random_state: int | None = None

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """From the forms that users may give: names of records, a path of terms, a `RandomState`."""
        options |= {name: parse_record(name, value) for name, value in options.items() if name in RECORD_TYPES}
        options["terms"] = parse_variables(options.get("terms"))
        if not isinstance(options.get("random_state"), Integral):
            options["random_state"] = None
        return cls(**options)

    def __post_init__(self) -> None:
        if self.n_clusters != "auto":
            check_count("the number of clusters", self.n_clusters, 1, MAX_CLUSTERS, other="auto")
        if self.binding not in (True, False, "auto"):
            raise ValueError(f"binding must be true, false or auto; got {self.binding!r}")
        if self.is_published and (self.binding not in (False, "auto") or self.n_clusters == "auto"):
            raise ValueError("binding and an automatic number of clusters need the averaging rule")
        check_choice("colour", self.colour, COLOURS)
        if self.categories and (self.is_published or self.colour != "none"):
            raise ValueError(
                'categorical columns need learning="averaging" and colour="none"; otherwise leave them out'
            )
        if self.terms and self.colour != "none":
            raise ValueError(f'terms describe raw values, but colour="{self.colour}" converts them: use colour="none"')
        check_choice("scale", self.scale, ("feature", "shared"))
        if self.sample not in ("auto", "all"):
            check_count("sample, if not auto or all,", self.sample, max(2, self.min_cluster_count))
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if self.n_init != "auto":
            check_count("n_init, if not auto,", self.n_init)
        check_count("max_epochs", self.max_epochs)
        check_number("tol", self.tol, 0, 1, "[)")
        self.synapses.check_span(self.encoder)

    @property
    def is_published(self) -> bool:
        return isinstance(self.learning, Published)

    @property
    def categories(self) -> dict[Any, list[str]]:
        """Of each categorical feature. In a fitted model, the keys are feature indices."""
        return get_categories(self.terms)

    @property
    def describes_raw_fields(self) -> bool:
        """Whether numeric terms or per-feature pool sizes tie the receptive neurons to the raw features."""
        has_terms = len(self.terms or ()) > len(self.categories)
        return has_terms or tuple in (type(self.encoder.narrow_fields), type(self.encoder.wide_fields))

    @property
    def adapts_to_table(self) -> bool:
        """Whether the fit may transform the columns. With binding="auto", it then also chooses the clusters' shape."""
        return bool(self.binding) and self.colour == "none" and not (self.is_published or self.describes_raw_fields)

    @property
    def min_cluster_count(self) -> int:
        return 2 if self.n_clusters == "auto" else int(self.n_clusters)

    @property
    def max_cluster_count(self) -> int:
        return MAX_AUTO_CLUSTERS if self.n_clusters == "auto" else int(self.n_clusters)

    @property
    def auto_sample_size(self) -> int:
        """Ranges, seeds and centres use at most this many rows, even where learning uses more."""
        return max(16_384, 128 * self.max_cluster_count)

    @property
    def sample_size(self) -> int | None:
        """The maximum number of rows to learn from; None for all."""
        if self.sample == "all":
            return None
        return self.auto_sample_size if self.sample == "auto" else int(self.sample)


def draw_seed(random_state: int | np.random.RandomState | None) -> int:
    """As in scikit-learn, None draws from NumPy's global state."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int((random_state or np.random).randint(2**31 - 1))
    check_count("the seed", random_state, 0)
    return int(random_state)


def parse_record(name: str, value: Any) -> Any:
    """The record for the option `name`, from a record, from its kind, or from None for the default."""
    record_type = RECORD_TYPES[name]
    if isinstance(value, Averaging | Published if record_type is Averaging else record_type):
        return value
    if record_type is Averaging:
        check_choice(name, value, RULE_TYPES)
        return RULE_TYPES[value]()
    if record_type in (Neighbourhood, Head):
        return record_type(value)
    if value is not None:
        raise ValueError(f"{name} must be None or a snn_torch.{record_type.__name__}; got {value!r}")
    return record_type()


def build_record(name: str, values: dict[str, Any]) -> Any:
    """The record for the option `name`, from its fields in a config or a model file."""
    record_type, values = RECORD_TYPES[name], dict(values)
    if record_type is Averaging:
        check_choice("learning.kind", kind := values.pop("kind", "averaging"), RULE_TYPES)
        record_type = RULE_TYPES[kind]
    if unknown := values.keys() - {option.name for option in fields(record_type)}:
        raise ValueError(f"there is no option {name}.{min(unknown)}; see --help")
    return record_type(**values)
