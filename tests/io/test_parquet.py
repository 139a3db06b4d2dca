import csv
import io
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from snn_torch.cli import cluster
from snn_torch.io import files
from snn_torch.io.contents import ReadOptions


@pytest.fixture(params=[1 << 19, 7], ids=["one block", "many blocks"], autouse=True)
def set_block_cells(monkeypatch, request):
    monkeypatch.setattr("snn_torch.io.tables.source.BLOCK_CELLS", request.param)


@pytest.fixture
def frame():
    columns = {
        "x": [0.1 + 0.2, -2.5, 4.0],
        "price": [Decimal("1.50"), Decimal("2.25"), None],
        "visits": pd.array([3, None, 5], "Int16"),
        "wait": pd.to_timedelta(["1 days 02:00:00.5", "-1s", None]),
        "month": pd.period_range("2020-01", periods=3, freq="M"),
        "area": ["10115", "80331", "01067"],
        "grade": pd.Categorical([3, 1, 3]),
        "colour": pd.Categorical(["red", "a,b", None], ["red", "unused", "a,b"], ordered=True),
        "member": [True, False, True],
        "seen": pd.date_range("2020-01-01 10:00", periods=3, tz="UTC"),
        "bin": pd.interval_range(0, 3),
        "tags": [[1, 2], [], None],
    }
    return pd.DataFrame(columns, index=pd.Index([7.5, 2.5, 9.5], name="depth"))


def write_result(path, suffix):
    table, file = replace(files.read_file(path, ReadOptions()), suffix=suffix), io.BytesIO()
    results = [(block, np.ones(len(block), np.uint8), np.full((len(block), 1), 0.5)) for block, _ in table.read_parts()]
    table.write_results(file, 1, results)
    return io.BytesIO(file.getvalue())


def read_csv_columns(path):
    rows = csv.reader(io.TextIOWrapper(write_result(path, ".csv"), newline=""))
    return {name: cells for name, *cells in zip(*rows, strict=True)}


def read_values(path, **options):
    return np.concatenate([part.values for _, part in files.read_file(path, ReadOptions(**options)).read_parts()])


def test_roles_follow_the_types(frame, tmp_path):
    frame.to_parquet(path := tmp_path / "t.parquet")
    table = files.read_file(path, ReadOptions())
    assert table.names == ["x", "price", "visits", "grade", "colour"]
    assert table.categories == {3: ["1", "3"], 4: ["a,b", "red"]}
    assert "wait (a duration), month (a date), area (text)" in table.notes[2]
    assert "depth (an index)" in table.notes[2]
    expected = [[0.1 + 0.2, 1.5, 3, 1, 1], [-2.5, 2.25, np.nan, 0, 0], [4, np.nan, 5, 1, np.nan]]
    np.testing.assert_array_equal(read_values(path), expected)
    selected = read_values(path, columns=["area", "grade", "member", "month", "depth"])
    assert selected[0].tolist() == [10115, 1, 1, 600, 7.5]


def test_csv_output_shows_the_values(frame, tmp_path):
    frame.to_parquet(path := tmp_path / "t.parquet")
    columns = read_csv_columns(path)
    assert columns["x"] == ["0.30000000000000004", "-2.5", "4"]
    assert columns["price"] == ["1.50", "2.25", ""]
    assert columns["wait"] == ["1 days 02:00:00.5", "'-0 days 00:00:01", ""]
    assert columns["month"] == ["2020-01", "2020-02", "2020-03"]
    assert columns["area"] == ["10115", "80331", "01067"]
    assert columns["colour"] == ["red", "a,b", ""]
    assert columns["seen"][0] == "2020-01-01 10:00:00Z"
    assert columns["bin"] == ["(0, 1]", "(1, 2]", "(2, 3]"]
    assert columns["depth"] == ["7.5", "2.5", "9.5"]


@pytest.mark.parametrize("frequency", ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "D", "h", "min", "s", "ms"])
def test_periods_are_formatted_as_in_pandas(tmp_path, frequency):
    periods = pd.period_range("1969-11-30", periods=9, freq=frequency)
    pd.DataFrame({"x": 1.5, "period": periods}).to_parquet(path := tmp_path / "t.parquet")
    assert read_csv_columns(path)["period"] == list(map(str, periods))


def test_periods_are_recognised_without_pandas(frame, tmp_path):
    frame.to_parquet(path := tmp_path / "t.parquet")
    code = f"""
import pathlib, sys
class Blocker:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Blocker())
from snn_torch.io import contents
from snn_torch.io.tables import parquet
table = parquet.read_parquet(pathlib.Path({str(path)!r}), contents.ReadOptions())
print(table.names, next(table.read_parts())[0].get_column(4))
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8", check=True).stdout
    assert output == "['x', 'price', 'visits', 'grade', 'colour'] ['2020-01', '2020-02', '2020-03']\n"


@pytest.mark.parametrize(
    "index", [pd.Index([7.5, 2.5, 9.5], name="depth"), pd.RangeIndex(5, 11, 2, name="n"), pd.RangeIndex(3)]
)
def test_parquet_output_keeps_types_and_metadata(frame, tmp_path, index):
    frame.attrs = {"unit": "m"}
    frame.set_axis(index).to_parquet(path := tmp_path / "t.parquet")
    expected = pd.read_parquet(path).assign(cluster=np.int32(1), membership_1=np.float32(0.5))
    result = pd.read_parquet(write_result(path, ".parquet"))
    pd.testing.assert_frame_equal(result, expected)
    assert result.attrs == {"unit": "m"}
    assert pq.read_table(write_result(path, ".parquet")).drop_columns(["cluster", "membership_1"]) == pq.read_table(
        path
    )


def test_a_named_range_index_is_a_csv_column(frame, tmp_path):
    frame.set_axis(pd.RangeIndex(5, 11, 2, name="n")).to_parquet(path := tmp_path / "t.parquet")
    assert read_csv_columns(path)["n"] == ["5", "7", "9"]


def test_integer_column_names_stay_readable(tmp_path):
    pd.DataFrame(np.eye(2)).to_parquet(path := tmp_path / "t.parquet")
    assert list(pd.read_parquet(write_result(path, ".parquet"))) == ["0", "1", "cluster", "membership_1"]


def test_text_input_gets_lossless_types(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "Title\nx;n;zip;id;id;note\n1;2;10115;9007199254740993;1;=1+1\n\n2;NA;80331;2;2;\n1.002,5;4;01067;3;x;b\n"
    )
    result = pq.read_table(write_result(path, ".parquet"))
    assert list(map(str, result.schema.types[:4])) == ["double", "int64", "string", "int64"]
    assert result.to_pydict() == {
        "x": [1, 2, 1002.5],
        "n": [2, None, 4],
        "zip": ["10115", "80331", "01067"],
        "id": [9007199254740993, 2, 3],
        "id.5": ["1", "2", "x"],
        "note": ["=1+1", None, "b"],
        "cluster": [1, 1, 1],
        "membership_1": [0.5, 0.5, 0.5],
    }


@pytest.mark.parametrize("data_type", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_blocks_are_bounded_in_bytes(tmp_path, monkeypatch, data_type):
    monkeypatch.setattr("snn_torch.io.tables.text.BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("snn_torch.io.tables.parquet._BATCH_ROWS", 16)
    notes = pa.array(["a" * 2000] * 300).cast(data_type)
    pq.write_table(pa.table({"x": np.full(300, 1.5), "note": notes}), path := tmp_path / "t.parquet")
    sizes = [len(block) for block, _ in files.read_file(path, ReadOptions()).read_parts()]
    assert sum(sizes) == 300
    assert max(sizes) * 2000 < 2 << 16


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_the_format_option_writes_parquet(tmp_path, monkeypatch, name):
    frame = pd.DataFrame({"x": [0.5, 0.75, 9.5, 9.25] * 5, "note": "a"})
    monkeypatch.chdir(tmp_path)
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    monkeypatch.setattr(sys, "argv", ["snn-cluster", name, "clusters=2", "format=parquet", "output=out"])
    cluster.main()
    result = pd.read_parquet("out/t.labels.parquet")
    pd.testing.assert_frame_equal(result[["x", "note"]], frame)
    assert result["cluster"].tolist() == [1, 1, 2, 2] * 5
