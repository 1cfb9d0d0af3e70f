"""Which rows of a table are its header, its samples, comments and totals."""

import math
import re

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.recipes import bayesian
from workbench.recipes.data import rows, tables

NAMES = ["acid", "sugar", "pH", "price"]
VALUES = np.random.default_rng(0).normal([7, 20, 3, 600], 1, (12, 4)).round(2)
FRAME = pd.DataFrame(VALUES, [f"vat {letter}" for letter in "ABCDEFGHIJKL"], NAMES)
CSV = FRAME.to_csv(index_label="sample", lineterminator="\n")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "wine.csv"


@pytest.fixture
def read(path, capsys):
    """The names and values of the columns of numbers, and what the reader said."""

    def read(text=None):
        if text is not None:
            path.write_text(text, encoding="utf-8")
        table = tables.read_table(path)
        numeric = ~np.isnan(table.values[0])
        names = np.array(table.columns)[numeric].tolist()
        return names, table.values[:, numeric].tolist(), capsys.readouterr().out

    return read


def line(label, numbers):
    return ",".join([label, *(f"{number:.2f}" for number in numbers)]) + "\n"


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("between", [" ", ",", ", ", "\t"])
@pytest.mark.parametrize("above", ["", "Wines of 2009, 12 rows and 4 columns\n", "A b c d\n"])
def test_a_header_from_savetxt_names_its_own_columns(read, path, delimiter, between, above):
    np.savetxt(path, VALUES, delimiter=delimiter, header=above + between.join(NAMES), footer="End")
    assert read()[:2] == (NAMES, VALUES.tolist())


def test_a_hash_may_be_a_name(read, path):
    assert read("# a b\n1 5 3\n2 6 1\n")[0] == ["#", "a", "b"]
    assert read("# of rooms,b\n1,5\n2,6\n")[0] == ["# of rooms", "b"]
    path.write_text("# a,b\n1,5\n2,6\n")
    assert tables.read_table(path).column_index("# a") == 0


@pytest.mark.parametrize("header", ["fixed acid sugar pH price", "White wine data"])
def test_names_that_do_not_fit_between_spaces_are_not_used(read, path, header):
    np.savetxt(path, VALUES, header=header, comments="")
    names, values, said = read()
    assert (names[0], values) == ("column 1", VALUES.tolist())
    assert "words do not fit rows of 4 cells" in said


def test_a_date_and_a_time_between_spaces_shift_no_name(read):
    text = "time a b\n2024-01-01 10:00 1.5 7\n2024-01-01 10:05 2.5 3\n"
    assert read(text)[:2] == (["a", "b"], [[1.5, 7], [2.5, 3]])


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("label", ['"{}"', "{}", "vat{}"])
def test_row_names_from_r_have_no_heading(read, delimiter, label):
    body = "".join(line(label.format(n), row) for n, row in enumerate(VALUES, 1))
    text = ",".join(NAMES) + "\n" + body
    assert read(text.replace(",", delimiter))[:2] == (NAMES, VALUES.tolist())


def test_several_comments_that_fit_are_mentioned(read):
    names, _, said = read("# a,b\n# m,kg\n1,5\n2,6\n")
    assert names == ["a", "b"] and "could also be in line 2" in said
    assert "could also be in line 1" in read("# a b\n# m kg\n1 5\n2 6\n")[2]
    assert read("# a b\n# T=300 P=1\n1 5\n2 6\n")[0] == ["a", "b"]


def test_decimal_commas_between_spaces(read):
    assert read(FRAME.to_csv(sep=" ", decimal=",", index=False))[:2] == (NAMES, VALUES.tolist())


@pytest.mark.parametrize("label", ["country", "", None])
@pytest.mark.parametrize("names", [[2019, 2020, 2021, 2022], [2020.0, 1990.0, 2005.0, 2010.0]])
def test_a_header_of_years_is_no_sample(read, label, names):
    text = FRAME.set_axis(names, axis=1).to_csv(index=label is not None, index_label=label)
    assert read(text)[:2] == (list(map(str, names)), VALUES.tolist())


def test_other_headers_of_numbers(read):
    assert read(FRAME.set_axis([400, 410, 420, "y"], axis=1).to_csv())[1] == VALUES.tolist()
    assert read(pd.DataFrame(VALUES).to_csv())[1] == VALUES.tolist()
    assert read(pd.DataFrame(VALUES, columns=[0, 6, 24, 48]).to_csv())[1] == VALUES.tolist()
    assert read(CSV.replace(",".join(NAMES), "9,19,2,601"))[1] == VALUES.tolist()


@pytest.mark.parametrize(
    "names",
    [[45000, 53000, 66000, 85000], [4000.12, 4000.57, 4001.03, "y"], [0, 2, 3, 5], [0, 1, 2, 0]],
)
def test_uneven_numbers_unlike_their_columns_are_a_header(read, names):
    text = FRAME.set_axis(list(map(str, names)), axis=1).to_csv(index=False)
    assert read(text)[:2] == (list(map(str, names)), VALUES.tolist())


def test_a_first_row_that_starts_a_series_is_data(read):
    sales = [[2000, 1900], *([2001 + n, 2200 + n**3] for n in range(9))]
    motion = [[0, 10, 20, 30], *([n / 16, *row[:3]] for n, row in enumerate(VALUES.tolist(), 1))]
    wave = [[0, 1], *([n / 5, round(math.cos(n / 5), 4)] for n in range(1, 12))]
    for rows_ in (sales, motion, wave):
        _, values, said = read("".join(",".join(map(str, row)) + "\n" for row in rows_))
        assert values == rows_ and "is a header, put a letter" in said


@pytest.mark.parametrize("header", ["", "name,city,job,note,a,b\n"])
def test_a_first_row_with_an_empty_text_is_data(read, header):
    text = header + "Al,p,q,,1.5,7\nBo,p,q,n,2,3\nCy,p,q,n,4,1\n"
    assert read(text)[1] == [[1.5, 7], [2, 3], [4, 1]]


@pytest.mark.parametrize("label", ["2024-01-{:02}", "S{}"])
def test_a_row_that_is_commented_out_is_left_out(read, label):
    lines = ["#" * (n == 9) + line(label.format(n + 1), row) for n, row in enumerate(VALUES)]
    _, values, said = read("".join(lines))
    assert values == np.delete(VALUES, 9, 0).tolist() and "comments: line 10" in said


@pytest.mark.parametrize("note", ["Source: ONS, 2023", "Source:,ONS"])
def test_a_note_after_a_blank_line_may_have_commas(read, note):
    _, values, said = read(f"{CSV}\n{note}\n")
    assert values == VALUES.tolist() and "notes under the data: line 15" in said


@pytest.mark.parametrize("text", ["Drama|War", "x;y"])
def test_a_delimiter_in_every_label_is_text(read, text):
    assert read(CSV.replace("vat", text))[:2] == (NAMES, VALUES.tolist())


def test_a_mark_that_may_be_for_thousands_is_mentioned(read):
    _, values, said = read("a;b\n1.368;2.100\n456;1.005\n")
    assert values == [[1368, 2100], [456, 1005]] and "read as thousands" in said
    _, values, said = read("a;b\n1.368;2.100\n4.560;1.005\n")
    assert values == [[1.368, 2.1], [4.56, 1.005]] and "read as decimals" in said


def test_amounts_are_read_without_their_sign(read):
    _, values, said = read('a,b,c\n1,5.1%,"$300,000"\n2,-7 %,-$950\n')
    assert values == [[1, 5.1, 300000], [2, -7, -950]] and "'b' (%), 'c' ($)" in said


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_is_not_needed(read, path, encoding):
    path.write_bytes(CSV.encode(encoding))
    assert read()[:2] == (NAMES, VALUES.tolist())


def test_data_that_look_like_a_header_stay(read):
    assert len(read("1990,1995\n2001,2003\n1980,2020\n")[1]) == 3
    assert read("a,b,c\n0,1,2\n5,3,4\n")[:2] == (["a", "b", "c"], [[0, 1, 2], [5, 3, 4]])
    _, values, said = read("1,2,3\n5,1,4\n0,7,2\n")
    assert len(values) == 3 and "If line 1 (1 2 3) is a header" in said
    _, values, said = read("1990,2005\n2500,1700\n1000,300\n1,2\n2,3000\n")
    assert len(values) == 5 and "If line 1 (1990 2005) is a header" in said


def test_years_under_a_header_are_a_second_header(read):
    names, values, said = read("n,a,b,c\nn,2019,2020,2021\nx,1,5,2\ny,3,4,9\n")
    assert (names, values) == (["a", "b", "c"], [[1, 5, 2], [3, 4, 9]])
    assert "a second header: line 2" in said


@pytest.mark.parametrize("dittos", ["B", "BC", "BCF"])
def test_ditto_marks_join_no_rows(read, dittos):
    text = re.sub(f"vat [{dittos}]", '"', CSV)
    twice = re.sub("(?m)^([^,]+,)", r"\1\1", text)
    for form in (text, twice, 'Vats of 50" and more\n' + text):
        assert read(form)[:2] == (NAMES, VALUES.tolist())


def test_row_labels_that_pandas_saved_twice_are_no_feature(read, path):
    pd.DataFrame(VALUES, columns=NAMES).to_csv(path)
    for _ in range(2):
        pd.read_csv(path).to_csv(path)
        assert read()[:2] == (NAMES, VALUES.tolist())


def test_a_pivot_tables_margins_are_named(read):
    long = FRAME.stack().rename_axis(["vat", "what"]).reset_index()
    pivot = long.pivot_table(0, "vat", "what", "sum", margins=True, sort=False)
    _, values, said = read(pivot.to_csv())
    assert len(values) == 12 and "'All', looks like a total" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("vat C", "#2 vat"), "line 4: '#2 vat' may be a row's label or"),
        (CSV + "Source: ONS, 2023\n", "line 14, sugar: .* If it is a note"),
        (",1.2,3.4,5.6\n0.5,2,1,4\n0.7,3,9,1\n", "line 1, column 1: the cell is empty"),
        ("name,x\nAl,1,5\nBo,2,5\n", "decimal commas"),
        ("a,b\n5%,$3\n6%,$4\n", "signs such as % and"),
        ("a,b\n1,5%\n2,6%\n3,n/a\n", "line 4, b: 'n/a' is not a number"),
        (CSV.replace("vat C", '"vat C'), "quote that is never closed"),
        ('"a\nb",c\n1,2\n\n3,x\n', "line 5, c"),
    ],
)
def test_what_is_ambiguous_is_refused(read, text, message):
    with pytest.raises(wb.DataError, match=message):
        read(text)


@pytest.mark.parametrize(("old", "new"), [("vat C", "#3"), ("vat A", "#ff00aa"), ("vat ", "#vat")])
def test_a_label_may_start_with_a_hash(read, old, new):
    assert read(CSV.replace(old, new))[:2] == (NAMES, VALUES.tolist())


def test_every_line_that_is_left_out_is_named(read):
    _, values, said = read("Wines\n" + CSV.replace("vat C", "# vat C") + "Source: a cellar\n")
    assert values == np.delete(VALUES, 2, 0).tolist()
    for words in ("Read 11 rows", "data: line 1 (Wines)", "comments: line 5", "data: line 15"):
        assert words in said
    assert "row labels: vat A" in read(FRAME.to_csv())[2]
    assert "lines 3 to 4" in read(CSV.replace("vat B", '"vat B').replace("vat C", 'vat C"'))[2]


@pytest.mark.parametrize(
    "text",
    [
        CSV + line("Grand total:", VALUES.sum(0)),
        CSV + line("", VALUES.sum(0)),
        CSV + line("Yhteensä", VALUES.sum(0)),
        CSV + line("Total", [*VALUES.mean(0)[:3], VALUES[:, 3].sum()]),
        CSV + "Total,,,,7200\n",
        CSV + line("Total", 3 * VALUES.sum(0)),
        CSV + line("Average", VALUES.mean(0)),
        CSV + line("Durchschnitt", VALUES.mean(0)),
        CSV + line("Overall", [*VALUES.sum(0)[:3], VALUES[:, 3].mean()]),
        CSV + FRAME.agg(["mean", "std", "sem", "var"]).to_csv(header=False),
        CSV + FRAME.describe().to_csv(header=False),
        CSV + FRAME.agg(["sum", "mean", "std", "min", "max"]).to_csv(header=False),
        CSV.replace("vat A", line("World", VALUES.sum(0)) + "vat A"),
        CSV.replace("vat F", line("North total", VALUES[:5].sum(0)) + "vat F")
        + line("South total", VALUES[5:].sum(0))
        + line("Total", VALUES.sum(0)),
    ],
    ids=lambda text: text.splitlines()[-1][:16],
)
def test_totals_are_left_out_and_named(read, text):
    _, values, said = read(text)
    assert values == VALUES.tolist()
    assert "totals or statistics of other rows: line" in said


@pytest.mark.parametrize("label", ["Max", "average", "Total Recall", "Total"])
def test_a_label_alone_makes_no_total(read, label):
    _, values, said = read(CSV.replace("vat L", label))
    assert values == VALUES.tolist() and f"line 13 ({label}" in said


def test_samples_that_add_up_by_chance_stay(read):
    rng = np.random.default_rng(1)
    bits = rng.integers(0, 2, (100, 4))
    text = "".join(line(rng.choice(["total knee", "partial knee"]), row) for row in bits)
    assert read("op,a,b,c,y\n" + text)[1] == bits.tolist()


def test_no_sample_of_a_small_table_is_taken_for_a_total(read):
    rng = np.random.default_rng(2)
    for _ in range(150):
        shape, places = (rng.integers(3, 15), rng.integers(2, 5)), rng.integers(3)
        values = rng.normal(rng.choice([0, 3]), rng.choice([1, 10]), shape).round(places)
        text = pd.DataFrame(values).add_prefix("x").to_csv(index=False)
        assert read(text)[1] == values.tolist()


@pytest.mark.parametrize("label", ["SD", "Min", "Max", "N", "Dim sum"])
def test_a_sample_may_be_called_like_a_statistic(read, label):
    rng = np.random.default_rng(3)
    for place in (-4, -2, -1) * 4:
        bits, labels = rng.integers(0, 2, (20, 3)), [f"s{n}" for n in range(20)]
        labels[place] = label
        assert read("s,a,b,c\n" + "".join(map(line, labels, bits)))[1] == bits.tolist()


@pytest.mark.parametrize("label", ["N", "Total"])
def test_a_gap_is_refused_whatever_the_label(read, label):
    with pytest.raises(wb.DataError, match="line 4, b: the cell is empty"):
        read(f"a,b,c\n1,2,{label}\n3,4,{label}\n5,,{label}\n6,7,{label}\n")


def test_sums_of_groups_are_named_under_any_label(read):
    groups = {"North": VALUES[:6], "South": VALUES[6:]}
    text = "s,a,b,c,d\n" + "".join(
        line(name, group.sum(0)) + "".join(line("vat", row) for row in group)
        for name, group in groups.items()
    )
    assert re.search(r"are statistics: line 2 \(North .*line 9 \(South", read(text)[2])


def test_an_unknown_row_after_a_statistic_is_mentioned(read):
    _, values, said = read(CSV + line("Mean", VALUES.mean(0)) + line("CV", [14, 5, 33, 0.2]))
    assert len(values) == 13 and "if they are statistics: line 15 (CV" in said


def test_an_old_code_page_is_shown_for_the_user_to_judge(read, path):
    path.write_bytes(CSV.replace("acid", "€ acid").encode("cp1252"))
    names, _, said = read()
    assert names[0] == "€ acid" and "read as windows-1252: 'sample,€ acid" in said
    path.write_bytes(CSV.replace("acid", "酸、").encode("shift-jis"))  # Not valid Windows-1252.
    _, values, said = read()
    assert values == VALUES.tolist() and "save it as UTF-8" in said


def test_limits_are_met_before_the_cells_are_read(path, monkeypatch):
    path.write_text(("1," * 600 + "1\n") * 12 + "bad," * 600 + "1\n")
    with pytest.raises(wb.DataError, match=r"601 numbers in line 10.*500 features"):
        bayesian.load(path)
    for module, limit in [(rows, "MAX_CELLS"), (tables, "MAX_BYTES")]:
        monkeypatch.setattr(module, limit, 99)
        with pytest.raises(wb.DataError, match="the most is 99"):
            bayesian.load(path)
