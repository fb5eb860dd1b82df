import pytest

from autotune_model.files import csv_rows
from autotune_model.files.csv_rows import read_rows
from autotune_model.tactics.errors import InputError


@pytest.fixture
def rows_of(tmp_path):
    def rows_of(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(path, ("n", "layer_name"), **options)

    return rows_of


@pytest.mark.parametrize(
    "content",
    [
        "n,layer_name\n4096,up\n",
        "\ufeffn,layer_name\r\n4096,up",
        "n,layer_name\r4096,up\r",
        "sep=;\nn;layer_name\n4096;up\n",
        "n\tlayer_name\n4096\tup\n",
        'Layer Name , "N"\n up , "4096"\n',
        "Shapes, as of May\n\n,,\nn,layer_name,,\n\n4096,up,,\n,,,\n",
        ",n,notes,layer_name\n0,4096,'a;b',up\n",
        "# from the profiler\nn,layer_name\n# 8,down\n#old\n4096,up\nn,layer_name\n",
        'n,layer_name\n"4,096",up\n',
        "n;layer_name\n4\u00a0096,00;up\n",
        "n,layer_name\n4096.0,up\n",
        "layer_name,n\nup,4096\nTotal,4096\n",
        "n,layer_name\n4096.000,up\n",
        "n,layer_name\n4.096E+03,up\n",
    ],
)
def test_every_way_of_saving_gives_the_same_row(rows_of, content):
    [row] = rows_of(content)
    assert (row.integer("n"), row.text("layer_name")) == (4096, "up")


@pytest.mark.parametrize(
    "text", ["4.096", "4,096", "4.000", "2.87E+04", "1.5", "#N/A", "4k", "1e99"]
)
def test_a_number_that_is_ambiguous_or_not_whole_is_refused(rows_of, text):
    [row] = rows_of(f"n;layer_name\n{text};up\n")
    with pytest.raises(InputError, match="line 2: n is"):
        row.integer("n")


def test_a_bad_row_fails_alone(rows_of):
    spilled, short, good = rows_of("n,layer_name\n4,096,up\n\n8\n16,down\n")
    with pytest.raises(InputError, match="line 2: 3 cells"):
        spilled.integer("n")
    with pytest.raises(InputError, match="line 4: layer_name is empty"):
        short.text("layer_name")
    assert short.text("layer_name", "none") == "none"
    assert good.integer("n") == 16


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "no column named n or layer_name"),
        ("n,layer\n1,up\n", "no column named layer_name"),
        ("n,layer_name\n", "no rows"),
        ("n,N,layer_name\n1,2,up\n", "two columns are named n"),
        ('n,layer_name\n1,"up\n2,down\n', "line 2: a quote"),
        ("n,layer_name\n1,é\n".encode("cp1252"), "save it as UTF-8"),
        ("n,layer_name\n" + "1,up\n" * 4, "limit of 3 rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(rows_of, content, reason):
    with pytest.raises(InputError, match=reason):
        rows_of(content, max_rows=3)


def test_a_file_past_the_size_limit_is_refused(rows_of, monkeypatch):
    monkeypatch.setattr(csv_rows, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        rows_of("n,layer_name\n1,up\n")
