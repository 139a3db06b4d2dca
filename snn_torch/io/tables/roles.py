"""Infers the role of each column of a table: a feature, known classes, an identifier, a date or text."""

import re
from collections.abc import Sequence

import numpy as np

from snn_torch.io.columns import match_columns
from snn_torch.io.contents import Array, Cells, ReadOptions
from snn_torch.io.tables import numbers

CATEGORIES = "categories"  # the exclusion of a column with a categorical type

_LABEL = re.compile(r"labels?|class|target", re.IGNORECASE)
_OUTPUT = re.compile(r"(cluster|cluster_name|membership_\d+)(\.\d+)?", re.IGNORECASE)
# The following patterns match the result of `_normalise_name`.
_DATE = re.compile(
    r"(.* )?((?<!to )date|datum|fecha|timestamp|datetime|birthdate|birthday|dob)"
    r"|date of .*|(created|updated|modified|deleted) ?(at|on)"
)
_TIME_HINT = re.compile(
    r"time|date|\b(at|on|ts|dt|epoch|unix|utc|start|end|login|seen|created|modified|registered|joined|posted)\b"
)
_ENTITY = (
    "(account|acct|application|article|booking|card|case|claim|client|contact|contract|cust|customer|device|doc|document|emp"
    "|employee|invoice|item|licen[cs]e|loan|member|movie|obj|object|order|participant|passenger|passport|patient"
    "|person|policy|product|receipt|record|ref|reference|registration|respondent|roll|row|sample|security|serial"
    "|session|shop|site|station|store|student|subject|supplier|ticket|tracking|transaction|user|vendor)"
)
_IDENTIFIER = re.compile(
    r"|index|idx|unnamed|index level|id .*|(.* )?(id|uid|uuid|guid|identifier)|.*(?<! of) (code|key|nr)|.+nummer"
    r"|(.* )?(ssn|isbn|ean|upc|gtin|sku|iban|imei|fips|mrn|barcode)( no| number)?"
    rf"|(.* )?{_ENTITY}s? ?(id|no|nr|num|nbr|number|#|code|key|ref|index|idx)"
)
_POSTCODE = re.compile(r"(.* )?(zip|zipcode|postcode|postal|postalcode|plz|postleitzahl|pincode|cep)")
_PHONE = re.compile(r"(.* )?(\w*phone|tel|tel[eé]fono?|téléphone|mobile|fax) ?(no|num|number|#)?")
# Measurements have such names too: "NO" is a gas, and "atomic number" a quantity.
_POSSIBLE_IDENTIFIER = re.compile(rf"{_ENTITY}|code|key|(.* )?(no|nr|n°|nº|№|num|nbr|number|#)|\w+id")
_WORD_ENDING_IN_ID = re.compile(r"\w*(acid|aid|bid|brid|fluid|grid|lipid|liquid|mid|oid|ovid|rapid|solid|valid)")
_ZERO_PADDED = re.compile(r"0\d{4,}")
_ISO_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?")
_MIN_OBJECT_LABELS = 3
_MIN_ROWS = 10  # below this, distinct or consecutive values are no evidence


def choose_features(
    names: list[str],
    exclusions: dict[int, str],
    head: Cells,
    sampled_rows: Cells,
    label_index: int | None,
    categorical: Sequence[int] = (),
) -> tuple[list[int], list[str]]:
    """The indices of the columns to cluster, and the name of each other column with the reason to exclude it.

    `exclusions` holds the reasons that follow from the file's column types.
    """
    reasons: dict[int, str | None] = {}
    for index, name in enumerate(names):
        if index in categorical:
            reasons[index] = None
        if index == label_index or index in categorical:
            continue
        reason = exclusions.get(index) or _find_exclusion(name, _get_column(sampled_rows, index))
        if not reason and len(names) > 1 and _is_row_number(_get_column(head, index)):
            reason = "an id"
        reasons[index] = reason
    if all(reasons.values()):
        raise ValueError("found no column of numbers to cluster: name some with columns=")
    excluded = [f"{names[index] or index + 1} ({reason})" for index, reason in reasons.items() if reason]
    return [index for index, reason in reasons.items() if not reason], excluded


def may_be_category(heading: str) -> bool:
    """False for the names of identifiers, dates, known classes and earlier outputs."""
    name = _normalise_name(heading)
    is_result = _OUTPUT.fullmatch(heading) or _LABEL.fullmatch(heading)
    return not (is_result or _IDENTIFIER.fullmatch(name) or _DATE.fullmatch(name))


def find_label(names: list[str], sampled_rows: Cells, options: ReadOptions) -> int | None:
    """The index of the column of known classes."""
    if options.label is not None:
        return match_columns(names, [options.label])[0]
    for index, name in enumerate(names):
        if not _LABEL.fullmatch(name):
            continue
        if not _are_distinct(list(filter(None, _get_column(sampled_rows, index))), _MIN_OBJECT_LABELS):
            return index
    return None


def _get_column(rows: Cells, index: int) -> list[str]:
    return [row[index].strip() for row in rows]


def _normalise_name(name: str) -> str:
    """For example, "customerID_2" becomes "customer id". A name without letters stays as it is."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[a-z])(?=I[Dd]$)|(?<=[A-Z])(?=Id$)", " ", name)
    return " ".join(re.findall(r"n°|[^\W\d_]+|[#№]", spaced.lower())) or name


def _find_exclusion(heading: str, cells: list[str]) -> str | None:
    """The reason not to cluster a column by default."""
    values = numbers.parse_column(cells, ".")
    is_finite = np.isfinite(values)
    if 2 * is_finite.sum() < len(cells):
        return "text" if any(map(numbers.is_word, cells)) else "mostly empty"
    values, cells = values[is_finite], [cell for cell, keep in zip(cells, is_finite, strict=True) if keep]
    are_integers = not (values % 1).any()
    if _LABEL.fullmatch(heading) and are_integers and _are_distinct(cells, _MIN_OBJECT_LABELS):
        return "an id"
    if _OUTPUT.fullmatch(heading) or _LABEL.fullmatch(heading):
        return "labels"
    name = _normalise_name(heading)
    if _DATE.fullmatch(name) or all(map(_ISO_DATE.fullmatch, cells)) or _is_unix_time(name, values):
        return "a date"
    return "an id" if are_integers and _is_identifier(name, cells, values) else None


def _is_unix_time(name: str, values: Array) -> bool:
    """Seconds to nanoseconds since 1970, from 1989 to 2049."""
    low, high = values.min(), values.max()
    return bool(_TIME_HINT.search(name)) and any(6e8 * unit < low <= high < 2.5e9 * unit for unit in (1, 1e3, 1e6, 1e9))


def _is_identifier(name: str, cells: list[str], values: Array) -> bool:
    if _IDENTIFIER.fullmatch(name):
        return True
    median = np.median(values)
    if (_POSTCODE.fullmatch(name) and median >= 500) or (_PHONE.fullmatch(name) and median >= 1e6):
        return True
    has_fixed_width = len(set(map(len, cells))) == 1
    if has_fixed_width and any(map(_ZERO_PADDED.fullmatch, cells)):
        return True
    if not _POSSIBLE_IDENTIFIER.fullmatch(name) or _WORD_ENDING_IN_ID.fullmatch(name):
        return False
    if name.endswith(" no") and median >= 1000:  # one identifier may be repeated over many rows
        return True
    is_serial = has_fixed_width or bool((np.diff(values) > 0).all()) or np.ptp(values) < 2 * len(values)
    return _are_distinct(cells, _MIN_ROWS) and (is_serial or not name.endswith((" number", " num")))


def _are_distinct(cells: Sequence[str], min_count: int) -> bool:
    return len(cells) >= min_count and len(set(cells)) >= 0.95 * len(cells)


def _is_row_number(cells: list[str]) -> bool:
    values = numbers.parse_column(cells, ".")
    values = values[np.isfinite(values)]
    if len(values) < _MIN_ROWS:
        return False
    is_first_number = values[0] in (0, 1, 100, 101) or (values[0] >= 1000 and not 1500 < values[0] < 2200)  # no year
    return is_first_number and bool((np.diff(values)[:-1] == 1).all())  # the last row may be a total
