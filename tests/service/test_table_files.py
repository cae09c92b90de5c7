"""CSV and Parquet files, as people save them."""

import csv
import io
import random
import unicodedata
import zipfile

import duckdb
import numpy as np
import pytest

from gradwire.limits import Limits
from gradwire.programs.runner import Runner
from gradwire_service.tables.loading import load_csv
from gradwire_service.tables.upload import read_table

CLEAN = """Âge,Monthly Charges,Contract,Paperless,Churn
34,29.85,Monthly,true,No
51,1256.95,One year,false,No
28,-53.85,Monthly,true,Yes
45,,"Two years, prépayé",false,No
39,0.07,,true,Yes
"""
ROWS = list(csv.reader(io.StringIO(CLEAN)))
COLUMNS = {
    "Âge": ("number", [34, 51, 28, 45, 39]),
    "Monthly Charges": ("number", [29.85, 1256.95, -53.85, None, 0.07]),
    "Contract": ("text", ["Monthly", "One year", "Monthly", "Two years, prépayé", None]),
    "Paperless": ("bool", [1, 0, 1, 0, 1]),
    "Churn": ("text", ["No", "No", "Yes", "No", "Yes"]),
}


def written(rows, change=str, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([change(cell) for cell in row] for row in rows)
    return text.getvalue()


def german(cell):
    return cell.replace(".", ",")


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": written(ROWS, german, delimiter=";"),
    "thousands points": written(ROWS, german, delimiter=";").replace("1256", "1.256"),
    "thousands spaces": written(ROWS, german, delimiter=";").replace("1256", "1\u202f256"),
    "thousands commas and money": CLEAN.replace("1256.95", '"$1,256.95"'),
    "quoted decimal commas": written(ROWS, german),
    "semicolons and points": written(ROWS, delimiter=";"),
    "tabs": written(ROWS, delimiter="\t"),
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r", 2).rstrip(),
    "spaces": written(ROWS, " {} ".format),
    "space after comma": CLEAN.replace(", ", "_").replace(",", ", ").replace("_", ", "),
    "empty rows": "\n" + CLEAN.replace("Yes\n", "Yes\n\n \n,,,,\n"),
    "title": "Customers, by month\n\n" + CLEAN,
    "padded title": "Customers,,,,\nExported,2024-01-31,,,\n,,,,\n" + CLEAN,
    "sep line": "sep=;\n" + written(ROWS, delimiter=";"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "TRUE": CLEAN.replace("true", "TRUE", 2).replace("false", "False"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "NA": CLEAN.replace("45,,", "45,#N/A,"),
    "percent and brackets": CLEAN.replace("0.07", "7%").replace("-53.85", "(53.85)"),
    "line break in a cell": CLEAN.replace("years, ", "years,\n\n"),
}


def contents(content, folder, is_parquet=False, **options):
    (path := folder / "upload").write_bytes(content)
    defaults = {"encoding": "utf-8-sig", "header": None, "decimal": None, "text": ()}
    table, _ = read_table(path, is_parquet, Runner(Limits()), **defaults | options)
    found = {}
    for name, column in table.columns.items():
        values = column.values.tolist()
        if column.type == "text":
            values = [column.categories()[0][code] if code >= 0 else None for code in values]
        found[name] = (column.type, [x if x == x else None for x in values])
    return found


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_reads_as_the_clean_one(form, tmp_path):
    assert contents(SAVED[form].encode(), tmp_path) == COLUMNS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(encoding, tmp_path):
    assert contents(CLEAN.encode(encoding), tmp_path, encoding=encoding) == COLUMNS


def test_parquet_reads_as_the_csv(server, tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    source = f"read_csv('{tmp_path}/t.csv', types = {{Churn: 'TEXT'}})"
    duckdb.execute(f"COPY (FROM {source}) TO '{tmp_path}/t.parquet'")
    content = (tmp_path / "t.parquet").read_bytes()
    assert contents(content, tmp_path, is_parquet=True) == COLUMNS
    assert server.send("PUT", "datasets/p", 201, content=content)["format"] == "parquet"
    cut = server.send("PUT", "datasets/p", 422, content=content[:-20])
    assert "cannot be read" in cut["detail"] and str(server.folder) not in cut["detail"]


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_come_back_exactly(seed, tmp_path):
    rng = random.Random(seed)
    count, delimiter = rng.randint(3, 40), rng.choice(",;\t|")
    words = ["a,b", 'say "hi"', "x;y", "p|q", "O'Neil", "'); DROP TABLE cells; --", "é", None]
    expected = {}
    for n in range(rng.randint(2, 6)):
        numbers = [rng.gauss(0, 1) * 10 ** rng.randint(-8, 8) for _ in range(count)]
        texts = ["word", *rng.choices(words, k=count - 1)]
        is_text = n and rng.random() < 0.5
        expected[f"c{n} {rng.choice(words)}"] = ("text", texts) if is_text else ("number", numbers)
    spell = german if delimiter == ";" else str
    rows = [list(expected), *zip(*(values for _, values in expected.values()), strict=True)]
    text = written(rows, lambda x: spell(str(x or "")), delimiter=delimiter)
    assert contents(text.encode(), tmp_path) == expected


def workbook():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("[Content_Types].xml", "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "mention"),
    [
        ("Title\n\n" + CLEAN.replace("\n28", "\n\nabout 28"), "row 7, column 'Âge' is 'about 28'"),
        (CLEAN.replace("0.07", "#DIV/0!"), "row 6, column 'Monthly Charges'"),
        (CLEAN.replace("0.07", "inf"), "row 6, column 'Monthly Charges'"),
        (CLEAN.replace("0.07", '"0,07"'), "row 6, column 'Monthly Charges'"),
        ("a,b\n" + "1,2\n" * 30_000 + "1,x\n", "row 30002, column 'b'"),
        ('a,b\n1,7\n2,"1,234"\n', "row 3, column 'b' is '1,234', and no other"),
        ("a;b\n1;1.234\n2;7\n", "?decimal=point"),
        (CLEAN.replace("51,", "51,1,"), "row 3 has more cells"),
        (CLEAN.replace("51,", "51,1,2,3,").replace("Monthly,", '"Mon\nthly",'), "row 3 has more"),
        (CLEAN.replace("51,", ""), "row 3 has fewer cells"),
        (CLEAN.replace("0.07", '"0.07'), "row 6 "),
        (CLEAN.replace("29.85", '"29.85'), "row 2 "),
        (CLEAN.replace("\n39", '\n"39'), "row 6 opens"),
        (CLEAN.replace("true,Yes\n", 'true,"Yes\n').replace(',"Yes', ",Yes", 1), "row 6 opens"),
        ("Ann,Paris,34,red,no\nBob,Rome,51,blue,yes\n", "row 1 should name the columns"),
        ("name,x,kind,y\nAnn,1,5,red,no\nBob,2,5,blue,yes\n", "row 2 "),
        ("name,x\na,1\nb,2\nTotal,3\n", "row 4, column 'name' is 'Total'"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "row 1 should name the columns"),
        (CLEAN.replace("Churn", "Âge "), "columns 1 and 5 are both named"),
        ("a,b\n", "no rows"),
        ("", "empty"),
        (CLEAN.encode("cp1252"), "?encoding="),
        (workbook(), "save the sheet as CSV"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_in_doubt_is_refused_with_the_place(server, content, mention):
    assert mention in server.send("PUT", "datasets/doubt", 422, content=content)["detail"]
    server.get("datasets/doubt", 404)


def test_the_options_settle_a_doubt(server):
    def examples(content, **query):
        reply = server.send("PUT", "datasets/settled", 201, content=content, params=query)
        return [column["examples"] for column in reply["columns"]]

    assert examples('a,b\n1,"1,234"\n', decimal="comma") == [[1], [1.234]]
    assert examples('a,b\n1,"1,234"\n', decimal="point") == [[1], [1234]]
    assert examples("a,b\n1,01\n1,3+\n", text="b") == [[1], ["01", "3+"]]
    assert examples("0,1,y\n5,6,7\n") == examples("y,2020,2024\n5,6,7\n") == [[5], [6], [7]]
    assert examples("0.5,1.5\n1,2\n", header=1) == [[1], [2]]
    for query in ({"text": "c"}, {"header": 9}, {"encoding": "rot13"}, {"decimal": "dot"}):
        server.send("PUT", "datasets/settled", 422, content="a,b\n1,2\n", params=query)


def test_the_reply_describes_each_column_and_points_things_out(server):
    rows = (f"{n},C-{n},{n % 2 or ' '},{'aA'[n % 2]},{n % 2} kg,2024-01-1{n}\n" for n in range(8))
    content = "Report\n,id,x,kind,weight,day\n" + "".join(rows)
    reply = server.send("PUT", "datasets/described", 201, content=content)
    assert server.get("datasets/described") == reply
    fields = ("name", "type", "blanks", "distinct", "id_like")
    assert [tuple(map(column.get, fields)) for column in reply["columns"]][:4] == [
        ("column 1", "number", 0, 8, True),
        ("id", "text", 0, 8, True),
        ("x", "number", 4, 1, False),
        ("kind", "text", 0, 2, False),
    ]
    mentions = ["'Report'", "counts up", "like an id", "'A' and 'a'", "'0 kg'", "dates"]
    for mention, note in zip(mentions, reply["notes"], strict=True):
        assert mention in note


def test_damaged_files_never_fail_the_server(server):
    rng = np.random.default_rng(0)
    for _ in range(60):
        content = bytearray(CLEAN.replace("Â", "A").replace("é", "e").encode())
        for position in rng.integers(len(content), size=rng.integers(1, 12)):
            content[position] = rng.choice(list(b'\0\1\n\r",;. 0e-'))
        reply = server.client.put("/v1/datasets/damaged", content=bytes(content))
        assert reply.status_code in (201, 422), content


def test_duckdb_reads_nothing_but_the_upload(tmp_path):
    for name in ("upload", "other.csv"):
        (tmp_path / name).write_text(CLEAN)
    with load_csv(tmp_path / "upload", "utf-8", None) as cells:
        with pytest.raises(duckdb.PermissionException):
            cells.database.execute(f"FROM read_csv('{tmp_path}/other.csv')")
        with pytest.raises(duckdb.Error, match="locked"):
            cells.database.execute("SET autoinstall_known_extensions = true")
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
        assert cells.database.execute(query).fetchall() == [("false",)] * 2
