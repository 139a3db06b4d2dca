import csv
import io
import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snn_torch.io import files
from snn_torch.io.contents import ReadOptions
from snn_torch.io.tables import csv_output
from snn_torch.io.tables.text import _split_plain_lines

PLAIN_CSV = "größe,b,town\n1.5,2000,Köln\n-2.25,30,Bonn\n0.0,4,Ulm\n"
EXPECTED_VALUES = [[1.5, 2000], [-2.25, 30], [0, 4]]


@pytest.fixture(params=[1 << 19, 7], ids=["one block", "many blocks"])
def read_table(tmp_path, monkeypatch, request):
    monkeypatch.setattr("snn_torch.io.tables.source.BLOCK_CELLS", request.param)

    def read_text(text, encoding="utf-8", **options):
        (tmp_path / "t.CSV").write_bytes(text.encode(encoding))
        table = files.read_file(tmp_path / "t.CSV", ReadOptions(**options))
        parts = [part for _, part in table.read_parts()]
        table.values = np.concatenate([part.values for part in parts])
        table.classes = None if table.label_index is None else np.concatenate([part.classes for part in parts])
        return table

    return read_text


def write_table(table):
    """With the rows in clusters 0, 1, 0 and so on."""
    file, clusters = io.BytesIO(), itertools.cycle([0, 1])
    blocks = [block for block, _ in table.read_parts()]
    table.write_results(
        file, 1, [(block, np.fromiter(clusters, int, len(block)), np.full((len(block), 1), 0.5)) for block in blocks]
    )
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        PLAIN_CSV.replace(",", ";"),
        PLAIN_CSV.replace(",", "\t"),
        PLAIN_CSV.replace(",", "|"),
        PLAIN_CSV.replace(",", "   "),
        PLAIN_CSV.replace(",", ", "),
        PLAIN_CSV.replace(",", ";").replace(".", ","),
        PLAIN_CSV.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
        PLAIN_CSV.replace("1.5", '"1,5"').replace("-2.25", '"-2,25"').replace("0.0", '"0,0"'),
        PLAIN_CSV.replace("2000", '"$2,000.00"').replace("-2.25", "(2.25)").replace("1.5", "150%"),
        PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace("\n", "\n\n"),
        PLAIN_CSV.replace("\n", ",\n,,,\n"),
        PLAIN_CSV.replace("Köln", '"Köln, am\nRhein; 5"'),
        "Survey of 2024\n\n" + PLAIN_CSV,
        "Survey, spring\n" + PLAIN_CSV,
        "Survey,,\n,,\n" + PLAIN_CSV,
        "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    ],
)
def test_common_dialects_give_the_same_values(read_table, text):
    table = read_table(text)
    assert table.names == ["größe", "b"]
    assert table.values.tolist() == EXPECTED_VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_cells_are_written_as_typed_in_the_same_encoding(read_table, encoding):
    table = read_table("Title\r\ngröße;code\r\n1,50;Köln\r\n\r\n2,5;007x\r\n", encoding)
    expected = "Title\r\ngröße;code;cluster;membership_1\r\n1,50;Köln;0;0,5\r\n\r\n2,5;007x;1;0,5\r\n"
    assert table.names == ["größe"]
    assert write_table(table) == expected.encode(encoding)


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("1,2\n3,4\n", ["column 1", "column 2"], [[1, 2], [3, 4]]),
        ("1,5;2,5\n3,5;4,5\n", ["column 1", "column 2"], [[1.5, 2.5], [3.5, 4.5]]),
        ("x,y\n1,5\n2,5\n", ["x", "y"], [[1, 5], [2, 5]]),
        ("x\n1,5\n2,5\n", ["x"], [[1.5], [2.5]]),
        ("Title\n\nx\n1.5\n2.5\n", ["x"], [[1.5], [2.5]]),
        ("0,1\n1.5,2\n3,4.5\n", ["0", "1"], [[1.5, 2], [3, 4.5]]),
        ("name,400,410,420\na,.5,.6,.7\nb,.1,.2,.3\n", ["400", "410", "420"], [[0.5, 0.6, 0.7], [0.1, 0.2, 0.3]]),
        ("ID,x\n7.0,\uff11.5\n9.0,2.5-\nTotal,-1\n", ["x"], [[1.5], [-2.5], [np.nan]]),
        (",x\n0,1.5\n1,2.5\n", ["x"], [[1.5], [2.5]]),
        ('"x" "y"\n"1" 1.5 2\n"2" 2.5 3\n', ["x", "y"], [[1.5, 2], [2.5, 3]]),
        ("x,y,t\ncm,kg,-\n1,2,a\n3,4,b\n", ["x", "y"], [[np.nan, np.nan], [1, 2], [3, 4]]),
        ("x,y\nNA,1\n2,oops\n3,4\n5\n6,7\n", ["x", "y"], [[np.nan, 1], [2, np.nan], [3, 4], [5, np.nan], [6, 7]]),
        ("Sample ID,month,x,Label\n17,2024_01,1.5,1\n4,2024_02,0.0,2\n", ["x"], [[1.5], [0]]),
        ("Order date,x\n45361,1.5\n45370,2.5\n", ["x"], [[1.5], [2.5]]),
        ("n,x\n" + "".join(f"{i + 1},{i % 2}\n" for i in range(10)), ["x"], [[0], [1]] * 5),
    ],
)
def test_features_and_data_rows_are_inferred(read_table, text, names, values):
    table = read_table(text)
    assert table.names == names
    np.testing.assert_array_equal(table.values, values)


def test_columns_can_be_selected_and_the_label_is_not_a_feature(read_table):
    table = read_table("id,X,y,kind\n7,1,2,a\n9,3,4,\n", columns=["x", "id"], label="KIND")
    assert table.values.tolist() == [[1, 7], [3, 9]]
    assert table.classes.tolist() == ["a", ""]


def test_an_ambiguous_mark_requires_the_decimal_option(read_table):
    text = "a;b\n1,234;5\n987;6\n"
    with pytest.raises(ValueError, match=r"'1,234'.*decimal=point or decimal=comma"):
        read_table(text)
    assert read_table(text, decimal=",").values[0, 0] == 1.234
    assert read_table(text, decimal=".").values[0, 0] == 1234


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("a,b\n", {}, "no column of numbers"),
        ("a,b\nx,y\n", {}, "no column of numbers"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", {}, "row 3 has 3 cells"),
        ('a,b\n1,2\n3,4\n5,6\n7,"8\n9,1\n', {}, "quotes"),
        ("a,b\n1,\0\n", {}, "not a text file"),
        (PLAIN_CSV, {"columns": ["town"]}, "'town' holds no numbers"),
        (PLAIN_CSV, {"columns": ["z"]}, "no column named 'z'"),
    ],
)
def test_an_invalid_table_raises_a_specific_error(read_table, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_table(text, **options)


def test_formulas_stay_text_and_earlier_output_is_not_a_feature(read_table):
    table = read_table("x,note,cluster\n-1.5,=1+1,1\n(2),@SUM(A1),2\n3,+44 20,1\n")
    assert table.names == ["x"]
    assert list(csv.reader(write_table(table).decode().splitlines())) == [
        ["x", "note", "cluster", "cluster.1", "membership_1.1"],
        ["-1.5", "'=1+1", "1", "0", "0.5"],
        ["(2)", "'@SUM(A1)", "2", "1", "0.5"],
        ["3", "+44 20", "1", "0", "0.5"],
    ]


def test_a_quoted_cell_may_span_blocks(read_table):
    text = "x,note\r\n" + '1.5,"a\r\nb, ""c""\r\nd"\r\n2.5,e\r\n' * 5
    table = read_table(text)
    assert table.values[:, 0].tolist() == [1.5, 2.5] * 5
    assert [row[:2] for row in csv.reader(io.StringIO(write_table(table).decode(), newline=""))] == list(
        csv.reader(io.StringIO(text, newline=""))
    )


@given(st.lists(st.sampled_from(['"', '"', ",", ",", "\n", "\r\n", "a", "1", " ", '"a"', ',"1",']), max_size=9))
@settings(max_examples=1500)
def test_the_fast_split_agrees_with_the_csv_module(pieces):
    content = "".join(pieces)
    for width in (1, 2, 3):
        if lines := _split_plain_lines(content, ",", width):
            assert [line.split(",") for line in lines] == list(
                csv.reader(io.StringIO(content, newline=""), strict=True)
            )


def test_bytes_after_the_head_are_written_unchanged(read_table, monkeypatch):
    monkeypatch.setattr("snn_torch.io.tables.delimited._ENCODING_SAMPLE_BYTES", 64)
    assert b"2.5,K\xf6ln," in write_table(read_table("x,town\n" + "1.5,Ulm\n" * 20 + "2.5,Köln\n", "cp1252"))
    for encoding, padding in itertools.product(["utf-8", "utf-16"], ["", "a", "ab"]):
        assert read_table(f"größe,t{padding}\n" + "1.5,€€€\n" * 20, encoding).names == ["größe"]


def test_roles_are_inferred_from_the_whole_file(read_table):
    rows = [f"{i % 7},{'' if i < 1200 else i % 5},{'' if i > 1200 else i % 3}\n" for i in range(4500)]
    assert read_table("a,filled_last,filled_first\n" + "".join(rows)).names == ["a", "filled_last"]


def test_memberships_are_formatted_to_six_decimals(rng):
    memberships = np.vstack([[0, 1, 0.5], [1e-6, 0.001, 0.9999999], [0.10001, 0.02, 4e-8], rng.random((500, 3))])
    lines = csv_output.format_results(np.arange(503) % 4, memberships, ";", ",")
    assert lines[:3] == [";0;0;1;0,5\r\n", ";1;0,000001;0,001;1\r\n", ";2;0,10001;0,02;0\r\n"]
    parsed = np.array([line.replace(",", ".").split(";")[2:] for line in lines], float)
    np.testing.assert_allclose(parsed, memberships, atol=5.1e-7, rtol=0)


def format_csv(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [*([header] if header else []), *rows])


@pytest.mark.parametrize(
    ("encoding", "name", "cell", "value"),
    [
        ("utf-8", "x", "\u22120.42", -0.42),
        ("utf-8", "x", "€9.63", 9.63),
        ("cp1252", "x", "€9.63", 9.63),
        ("cp1252", "x", "1\xa0234.50\xa0€", 1234.5),
        ("cp1252", "Größe", "1.5", 1.5),
        ("cp1252", "durée prévue", "1.5", 1.5),
        ("cp932", "身長", "1.5", 1.5),
        ("cp1251", "возраст", "1.5", 1.5),
        ("utf-16", "身長", "\u22121.5", -1.5),
    ],
)
def test_encodings_give_the_names_the_values_and_the_same_bytes(read_table, encoding, name, cell, value):
    table = read_table(f"name,{name},y\n" + f"Tom,{cell},0.37\n" * 60, encoding)
    assert table.names == [name, "y"]
    assert table.values.tolist() == [[value, 0.37]] * 60
    assert write_table(table).decode(encoding).splitlines()[1] == f"Tom,{cell},0.37,0,0.5"


@pytest.mark.parametrize(
    ("encoding", "header"),
    [
        ("cp1252", "Höhe;Länge;Maß"),
        ("cp1252", "año;peso;talla"),
        ("cp1251", "возраст;рост;вес"),
        ("cp932", "身長;体重;年齢"),
    ],
)
def test_a_header_above_many_rows_of_digits_is_decoded(read_table, rng, encoding, header):
    names = header.split(";")
    assert read_table(format_csv(names, (100 * rng.random((500, 3))).round(2), ";"), encoding).names == names


@pytest.mark.parametrize(("cell", "value"), [("1 234,50 €", 1234.5), ("€5", 5)])
def test_the_euro_sign_is_parsed_in_rows_without_words(read_table, cell, value):
    assert read_table("x;y\n" + f"{cell};2\n" * 60, "cp1252").values.tolist() == [[value, 2]] * 60


def test_utf8_after_an_ascii_head_is_decoded(read_table, monkeypatch):
    monkeypatch.setattr("snn_torch.io.tables.delimited._ENCODING_SAMPLE_BYTES", 64)
    assert read_table("x,y\n" + "1.5,2\n" * 20 + "\u22120.5,€3\n").values[-1].tolist() == [-0.5, 3]


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|", " "])
@pytest.mark.parametrize("other_cell", ["7", "0.5"])
def test_grouped_thousands_require_the_decimal_option(read_table, separator, other_cell):
    text = format_csv(["a", "b"], [[cell, other_cell] for cell in ["950", "980", "1.020", "1.050"]], separator)
    with pytest.raises(ValueError, match=r"'1.050' \(column 'a'\).*decimal=point or decimal=comma"):
        read_table(text)
    assert read_table(text, decimal=",").values[:, 0].tolist() == [950, 980, 1020, 1050]


def test_grouped_thousands_outside_the_sample_require_the_decimal_option(read_table, monkeypatch):
    monkeypatch.setattr("snn_torch.io.tables.inference._SAMPLE_ROWS", 4)
    cells = ["950"] * 41 + ["1.020"] + ["980"] * 40
    with pytest.raises(ValueError, match=r"'1\.020'.*decimal="):
        read_table(format_csv(["a", "b"], [[cell, 5] for cell in cells], "\t"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0.125", "1.250", "12.345"], [0.125, 1.25, 12.345]),
        (["1.250", "12.345", "0"], [1.25, 12.345, 0]),
        (["950", "1.021", "2.5"], [950, 1.021, 2.5]),
        (["950", "1.020", "1.050.000"], [950, 1020, 1050000]),
        (["950", "1,020", "12,34,567"], [950, 1020, 1234567]),
        (["950", "1 020", "1'050"], [950, 1020, 1050]),
    ],
)
def test_a_column_resolves_its_ambiguous_marks(read_table, cells, expected):
    assert read_table(format_csv(["a", "b"], [[cell, 5] for cell in cells], "\t")).values[:, 0].tolist() == expected


@pytest.mark.parametrize("title", ["", "Population,in thousands\n"])
@pytest.mark.parametrize("high", [9, 3000, 10**6])
@pytest.mark.parametrize(
    "header", [["country", 2019, 2020, 2021], ["Kraj", 2020, 2010], ["", 1990, 2005, 2007]], ids=str
)
def test_years_are_a_header_above_integers(read_table, rng, header, high, title):
    values = rng.integers(high, size=(26, len(header) - 1))
    table = read_table(title + format_csv(header, [[chr(65 + i) * 3, *row] for i, row in enumerate(values)]))
    assert table.names == list(map(str, header[1:]))
    assert table.values.tolist() == values.tolist()


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("names", [["400.5", "402.7"], ["3999.6", "3997.7", "3995.8", "3993.1"]])
@pytest.mark.parametrize("prefix", ["S", ""])
def test_wavelengths_are_a_header_above_decimals(read_table, rng, names, scale, prefix):
    values = (scale * rng.random((30, len(names)))).round(4)
    table = read_table(format_csv(["sample", *names], [[f"{prefix}{i}", *row] for i, row in enumerate(values)]))
    assert table.names == names
    assert table.values.tolist() == values.tolist()


def test_an_ambiguous_first_row_requires_the_header_option(read_table, rng):
    text = format_csv([10, 20, 30], rng.integers(50, size=(30, 3)))
    with pytest.raises(ValueError, match="header=true or header=false"):
        read_table(text)
    assert read_table(text, header=True).names == ["10", "20", "30"]
    assert read_table(text, header=False).row_count == 31


@pytest.mark.parametrize("text", ["country,2019,2020,2021\n", "2019,2020\n", "Title\nsample,400.5,402.7\n\n"])
def test_a_numeric_header_without_rows_is_rejected(read_table, text):
    with pytest.raises(ValueError, match="no rows below the header"):
        read_table(text)
    assert read_table(text, header=False).row_count == 1


@pytest.mark.parametrize("text", ["1.5,2.5,3.5\n", "Tom,1.5,2.5,3.5\n"])
def test_a_single_row_of_measurements_is_data(read_table, text):
    assert read_table(text).values.tolist() == [[1.5, 2.5, 3.5]]


def test_headerless_tables_keep_their_first_row(read_table, rng):
    years = np.sort(rng.integers(1950, 2020, (30, 2))) + np.array([0, 1])
    ordered = np.sort(rng.random((30, 9))).round(4)
    for values in [years, ordered, *(rng.normal(size=(30, width)).round(2) for width in (1, 2, 3, 4) * 5)]:
        assert read_table(format_csv(None, values)).values.tolist() == values.tolist()
        assert read_table(format_csv(None, [["Tom", *row] for row in values])).values.tolist() == values.tolist()


NORTH_ROWS = "Oslo,10,1.5\nBergen,20,2.5\nBodo,35,1\n"
SOUTH_ROWS = "Rome,40,3\nBari,50,0.5\nPisa,7,2\n"
CITY_VALUES = [[10, 1.5], [20, 2.5], [35, 1], [40, 3], [50, 0.5], [7, 2]]


@pytest.mark.parametrize(
    "body",
    [
        NORTH_ROWS + SOUTH_ROWS + "Total,162,10.5\nSource: a survey\n",
        NORTH_ROWS
        + SOUTH_ROWS
        + "TOTAL:,170,1.75\n\nSource: office, 2020, 7\n* estimated\nSee a, b, c, and d\nPage one\n",
        NORTH_ROWS + SOUTH_ROWS + "Total,162,10.5\nAverage,27,1.75\nMin,7,0.5\nMax,50,3\n",
        "Total,162,10.5\n" + NORTH_ROWS + SOUTH_ROWS,
        NORTH_ROWS + "Subtotal,65,5\n" + SOUTH_ROWS + "Subtotal,97,5.5\nGrand Total,162,10.5\n",
        NORTH_ROWS + "North Total,65,1.7\n" + SOUTH_ROWS + "Total south,97,1.8\n",
        "Total north,65,5\n" + NORTH_ROWS + "Total south,97,5.5\n" + SOUTH_ROWS,
        *(NORTH_ROWS + SOUTH_ROWS + f"{label},162,10.5\n" for label in ["Insgesamt", "Итого", "合計", "World", ""]),
        "All cities,162,10.5\n" + NORTH_ROWS + SOUTH_ROWS,
    ],
)
def test_totals_have_no_values(read_table, body):
    table = read_table("city,a,b\n" + body)
    assert table.values[~np.isnan(table.values).all(1)].tolist() == CITY_VALUES
    assert any(note.startswith("totals left out: data row") for note in table.notes)


def test_a_total_above_the_header_is_a_title(read_table):
    table = read_table("Total,162,10.5\ncity,a,b\n" + NORTH_ROWS + SOUTH_ROWS)
    assert (table.names, table.values.tolist()) == (["a", "b"], CITY_VALUES)


@pytest.mark.parametrize("label", ["Total", "Total Recall", "Summer", "Average"])
def test_a_row_that_only_resembles_a_total_is_data(read_table, label):
    table = read_table("name,a,b\n" + NORTH_ROWS + f"{label},12,2.25\n" + SOUTH_ROWS + "Max,900,80\n")
    assert table.values.tolist() == [*CITY_VALUES[:3], [12, 2.25], *CITY_VALUES[3:], [900, 80]]


@pytest.mark.parametrize(
    ("names", "low", "high"),
    [
        ("customer_no userid CustomerID custno id_client Order-Number acct# product_code Kundennummer", 1, 20),
        ("zip ZipCode postal_code billing_zip PLZ tweetid parcel_no ticket", 10_000, 99_999),
        ("phone Phone2 mobile_number telephone fax", 2 * 10**9, 9 * 10**9),
        ("created_at updatedAt last_login event_time ts date_joined", 16 * 10**8, 17 * 10**8),
        ("created_at signup_time", 16 * 10**11, 17 * 10**11),
        ("day", 20240101, 20240129),
    ],
)
def test_identifiers_are_excluded_and_reported(read_table, rng, names, low, high):
    names = names.split()
    text = format_csv(["x", *names], [[0.5, *row] for row in rng.integers(low, high, (40, len(names)))])
    table = read_table(text)
    assert table.names == ["x"]
    assert all(f"{name} (a" in table.notes[1] for name in names)
    assert read_table(text, columns=names).names == read_table(text, feature_names=names).names == names


@pytest.mark.parametrize("high", [10, 50_000])
def test_measurements_with_similar_names_are_features(read_table, rng, high):
    header = "humid,lipid,uric_acid,amount_paid,number_of_rooms,no_of_children,num_orders,phone_minutes,phone,"
    header += "uv_index,lines_of_code,sales_to_date,time,created,reynolds_number,cell_num,class_1,customers"
    names = header.split(",")
    assert read_table(format_csv(names, rng.integers(high, size=(40, len(names))))).names == names


def test_a_label_of_unique_numbers_is_an_identifier(read_table):
    text = format_csv(["label", "area", "class"], [[3 * i + 2, i % 7 + 0.5, i % 2] for i in range(20)])
    assert read_table(text).notes == ["columns used: area", "left out: label (an id)", "scored against: class"]
    assert read_table(text, label="label").classes[:2].tolist() == ["2", "5"]


@pytest.mark.parametrize("template", ["1.5,{}\n", '1.5,"{}"\n'])
@pytest.mark.parametrize("row_index", [0, 300])
def test_a_long_cell_is_rejected_with_the_limit(read_table, template, row_index):
    rows = ["2.5,item 5\n"] * 400
    rows[row_index] = template.format("word 5 " * 20_000)
    with pytest.raises(ValueError, match=rf"^line {row_index + 2}: a cell is longer than the limit of 131,072 \w+$"):
        read_table("x,note\n" + "".join(rows))


def test_a_wide_table_is_rejected_with_the_limit(read_table):
    text = format_csv([f"gene{i}" for i in range(20_000)], [[0.123456] * 20_000] * 3)
    with pytest.raises(ValueError, match="20,000 columns, past the limit of 16,384"):
        read_table(text)
    assert read_table(text, columns=["gene7"]).values.tolist() == [[0.123456]] * 3


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("cell", "prefix"),
    [
        *((cell, "'") for cell in ["+1+1", "-A1*2", "-1-1", "@A1", " =A1", "-2^3", "+1e3*2", "-1 + A1"]),
        *((cell, "") for cell in ["-1.5", "+3", "-1e-5", "-5%", "-$4", "-", "a-b", "2024-01-02", "a@b.org", "-inf"]),
    ],
)
def test_only_formulas_get_an_apostrophe(read_table, cell, prefix, separator):
    table = read_table(format_csv(["x", "note"], [[-1, cell], [2, "a"], [3, "b"]], separator))
    assert write_table(table).decode().splitlines()[1].split(separator)[:2] == ["-1", prefix + cell]


def test_memory_is_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("snn_torch.io.tables.text.BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("snn_torch.io.tables.delimited._ENCODING_SAMPLE_BYTES", 1 << 16)
    path = tmp_path / "t.csv"
    path.write_text("x,note\n" + f"1.5,{'a' * 10_000}\n" * 2000)
    files.read_file(path, ReadOptions())  # imports are not part of the peak
    tracemalloc.start()
    row_count = sum(len(block.format_lines()) for block, _ in files.read_file(path, ReadOptions()).read_parts())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 2000
    assert peak < path.stat().st_size / 8
