import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.recipes.data.tables import read_table

VALUES = [[7.5, 1065, 6], [-0.28, 2, 5], [0.001, 3, 7]]
BODY = "7.5,1065,6\n-.28,2,5\n1e-3,3,7\n"
CLEAN = "acidité,sugar,quality\n" + BODY


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "wine.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "wine.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\r\n\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ",\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace("-.", "\N{MINUS SIGN}0."),
        CLEAN.replace("1065", '"1,065"'),
        CLEAN.replace(",", ";").replace(".", ",").replace("1065", "1.065"),
        CLEAN.replace(",", ";").replace("1065", "1\N{NARROW NO-BREAK SPACE}065"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Wines of 2009, white\nRows:,3\n,,\n" + CLEAN + "\nSource: a cellar\n",
        CLEAN.replace("\n-", "\n# checked twice\nacidité,sugar,quality\n-"),
        "acidité,sugar,quality\ng/l,g/l,points\n" + BODY,
        ",acidité,sugar,quality\n0,7.5,1065,6\n1,-0.28,2,5\n2,0.001,3,7\n",
        '"acidité" "sugar" "quality"\n"1" 7.5 1065 6\n"2" -0.28 2 5\n"3" 0.001 3 7\n',
        "".join(f",{line}\n" for line in CLEAN.splitlines()),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    table = read(text)
    assert table.columns == ["acidité", "sugar", "quality"]
    assert table.values.tolist() == VALUES


@pytest.mark.parametrize("above", ["", "\ufeff", "White wine\n\n", "White wine,,\n", "0,1,2\n"])
def test_no_row_is_lost_without_a_header(read, above):
    table = read(above + BODY)
    assert table.columns == ["column 1", "column 2", "column 3"]
    assert table.values.tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("a,b,c\n", "no rows"),
        ("a\n1\n2\n", "one column"),
        ("PK\3\4\0\0", "not a text file"),
        (CLEAN.replace("2,5", ",5"), "line 3, sugar: the cell is empty"),
        (CLEAN.replace("2,5", "NA,5"), "line 3, sugar: 'NA' is not a number"),
        (BODY.replace("1065", "?"), "line 1, column 2: '\\?' is not a number"),
        ("a,b,c\n7.5,NA,NA\n" + BODY, "line 2, b: 'NA' is not a number"),
        ("a,b,c\nNA,NA,NA\n" + BODY, "line 2, a: 'NA' is not a number"),
        (CLEAN.replace("1065", "1e99"), "line 2, sugar: '1e99' is too large"),
        (CLEAN.replace("-.28", "#DIV/0!"), "line 3, acidité: '#DIV/0!' is not a number"),
        ("1,5;.28;1.065\n2,5;.3;735\n", "line 1, column 3: .* decimals or thousands"),
        (CLEAN + "4.5", "line 5, sugar: the cell is empty"),
        (CLEAN + "1,2,3,4\n", "line 5: 4 cells"),
        (CLEAN + "Total,1070,18\n", "line 5, acidité: 'Total'"),
        ("a,b\n1,5,2\n2,5,3\n", "decimal commas"),
        ('a,b\n"1,065",1\n2,3\n', "decimals or thousands"),
        ("a;b\n1,5;1\n2.5;3\n", "line 3, a: '2.5' has another decimal mark"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(read, text, message):
    with pytest.raises(wb.DataError, match=rf"wine\.csv.*{message}"):
        read(text)


def test_the_target_is_found_by_name_or_number(read):
    table = read(CLEAN)
    targets = [None, "sugar", " Sugar", "1", 1, 2.0]
    assert [table.column_index(target) for target in targets] == [2, 1, 1, 0, 0, 1]
    for wrong, message in [("suger", "Did you mean 'sugar'"), ("0", "1 to 3"), (4, "1 to 3")]:
        with pytest.raises(wb.DataError, match=message):
            table.column_index(wrong)
    with pytest.raises(wb.DataError, match="2 columns called 'a'"):
        read("a,a,b\n" + BODY).column_index("a")


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    rows=st.integers(2, 5).flatmap(
        lambda width: st.lists(
            st.lists(st.integers(-(10**6), 10**6), min_size=width, max_size=width), min_size=2
        )
    ),
    delimiter=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    titled=st.booleans(),
    named=st.booleans(),
)
def test_what_csv_writes_is_read_back(
    tmp_path_factory, rows, delimiter, mark, quoting, encoding, titled, named
):
    values = np.array(rows) / 100
    names = [f"€ per m2; lot {index}, net" for index in range(values.shape[1])]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([["Prices"], []] * titled + [names] * named)
    writer.writerows([f"{value:.2f}".replace(".", mark) for value in row] for row in values)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    table = read_table(path)
    np.testing.assert_array_equal(table.values, values)
    assert (table.columns == names) == named


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.text('012.,;\t "\n\r#ae-', max_size=40))
def test_any_text_gives_finite_numbers_or_a_message(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "anything.csv"
    path.write_text(text)
    try:
        table = read_table(path)
    except wb.DataError as error:
        assert "anything.csv" in str(error)
    else:
        assert (np.isfinite(table.values).all(0) | np.isnan(table.values).all(0)).all()
        assert table.values.shape[1] == len(table.columns) > 1
