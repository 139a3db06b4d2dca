"""Excel workbooks, written by openpyxl."""

import csv
import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from snn_torch.io import files
from snn_torch.io.contents import ReadOptions


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def read_values(path, **options):
    return np.concatenate([part.values for _, part in files.read_file(path, ReadOptions(**options)).read_parts()])


def test_a_report_sheet_is_labelled_with_its_cells_unchanged(run_command, blobs):
    values, classes = blobs([[0, 0], [20, 20]], 20)
    values = values.round(3)
    rows = [
        [f"Müller {index}", datetime.date(2024, 1, 1 + index % 9), *row] for index, row in enumerate(values.tolist())
    ]
    rows[0][0] = "+A1*2"
    table = [["Sales"], [], ["name", "day", "width", "height"], *rows, ["Total", None, *values.sum(0).tolist()]]
    write_workbook("a.xlsx", notes=[["Read me"]], empty=[], data=table)
    result = run_command("cluster", "a.xlsx", "clusters=2", "output=out")
    assert not result.errors
    assert "sheet used: data" in result.stdout
    assert "columns used: width, height" in result.stdout
    output = list(csv.reader(Path("out/a.labels.csv").read_text("utf-8-sig").splitlines()))[3:]
    assert [row[:2] for row in output[:2]] == [["'+A1*2", "2024-01-01"], ["Müller 1", "2024-01-02"]]
    assert np.array_equal(np.array([row[2:4] for row in output[:-1]], float), values)
    assert [int(row[4]) for row in output] == [*(classes + 1), 0]
    assert not run_command("cluster", "a.xlsx", "clusters=2", "format=parquet", "output=out").errors
    assert np.array_equal(pd.read_parquet("out/a.labels.parquet")[["width", "height"]][:-1], values)


def test_stored_numbers_are_never_ambiguous_but_text_can_be(tmp_path):
    write_workbook(
        path := tmp_path / "a.xlsx", data=[["x", "y"], [950, "1,5"], [1.025, "2,25"], [], [3, None], [4, 1.125]]
    )
    np.testing.assert_array_equal(read_values(path), [[950, 1.5], [1.025, 2.25], [3, np.nan], [4, 1.125]])
    write_workbook(path, data=[["x", "y"], [1, "950"], [5, "1,500"], [3, "2,250"]])
    with pytest.raises(ValueError, match="decimal="):
        read_values(path)


def test_series_chooses_a_sheet(tmp_path):
    write_workbook(path := tmp_path / "a.xlsx", May=[["x"], [1.5], [7]], June=[["x"], [2.5], [9], [4]])
    assert [len(read_values(path, series=series)) for series in (None, "may", "1", "2")] == [3, 2, 2, 3]
    with pytest.raises(ValueError, match="the sheets are May, June"):
        read_values(path, series="July")


def test_a_distant_cell_gets_a_quick_refusal(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="spans too many cells"):
        read_values(tmp_path / "a.xlsx")
