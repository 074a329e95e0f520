import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import sys
import zipfile
from compression import zstd

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.errors import UsageError
from evalfleet.records.plan import Verifier
from evalfleet.rows.columns import ColumnOptions
from evalfleet.rows.inputs import InputOptions, RowReader
from evalfleet.rows.matching.modes import match_output
from evalfleet.settings import Limits

EXPECTED_ROWS = [("007", "a, b", "1.10"), ("é", 'say "x"\ntwice', "2")]
TABLE = 'id,input,expected\n007,"a, b",1.10\né,"say ""x""\ntwice",2\n'
LINES = '{"id": "007", "input": "a, b", "expected": 1.10}\n{"id": "é", "input": "say \\"x\\"\\ntwice", "expected": 2}\n'
ARRAY = f"[{LINES.replace('}\n{', '},\n{')}]"


def build_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def read_rows(path, match=None, limits=None, table=None, qrels=None, **columns):
    options = InputOptions(path=path, columns=ColumnOptions(**columns), table=table, qrels=qrels)
    return [row for row, _ in RowReader(options, limits or Limits(), Verifier(match=match)).iter_rows()]


def parse_rows(directory, name, content, match=None, **limits):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.id, row.input, row.expected) for row in read_rows(directory / name, match, Limits(**limits))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", TABLE),
        ("a.csv", "\ufeff" + TABLE.replace("\n", "\r\n")),
        ("a.csv", TABLE.replace("\n", "\r")),
        ("a.CSV", "My eval, v2,\n,,\n" + TABLE.replace("id,input,expected", " ID ,Input,EXPECTED") + ",,\n\n"),
        ("a.csv", 'sep=;\nid;input;expected;\n007;a, b;1.10;\né;"say ""x""\ntwice";2\n'),
        ("a.csv", '"id", "input", "expected"\n"007", "a, b", "1.10"\n"é", "say ""x""\ntwice", "2"'),
        ("a.txt", 'note\texpected\tid\tinput\nx\t1.10\t007\ta, b\n\t2\té\t"say ""x""\ntwice"\n'),
        ("a.jsonl", LINES),
        ("a.json", LINES),
        ("a.json", ARRAY),
        ("a.json", "\ufeff" + f'{{"canary": "x", "tags": ["y"], "cases": {ARRAY}}}'),
        ("a.json", f'{{"id": "set",\n"authors": [{{"name": "x"}}], "examples": {ARRAY}}}'),
        (
            "a.yaml",
            '- {id: 007, input: \'a, b\', expected: 1.10}\n- {id: é, input: "say \\"x\\"\\ntwice", expected: 2}',
        ),
        ("a.csv", TABLE.replace("input,expected", "Question,Best Answer")),
        ("a.jsonl", LINES.replace('"input"', '"prompt"').replace('"expected"', '"ideal"')),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.csv.bz2", bz2.compress(TABLE.encode())),
        ("a.json.xz", lzma.compress(ARRAY.encode())),
        ("a.zst", zstd.compress(TABLE.encode())),
        ("a.zip", build_zip({"data/a.json": ARRAY})),
        ("a", "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n").replace('"id"', '"ID"')),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_equivalent_file_formats_give_the_same_rows(tmp_path, name, content):
    assert parse_rows(tmp_path, name, content) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("a.csv", TABLE + "007,again,3\n", "line 5: duplicate id '007'.* line 2"),
        ("a.csv", TABLE + "8,a, b,3\n", "line 5: the header has 3 cells and this row has 4"),
        ("a.csv", TABLE + "8,cut\n", "line 5: the header has 3 cells"),
        ("a.csv", TABLE + '8,"open,3\n9,b,4\n', "line 5: a quote is not closed"),
        ("a.csv", TABLE + ",b,4\n", "line 5: this row needs an `id`"),
        ("a.csv", TABLE + "Total,,3.10\n", "line 5: 'Total' has no `input`"),
        ("a.csv", TABLE.encode("latin-1"), "line 3: .*UTF-8"),
        ("a.csv", TABLE.encode("utf-16"), "line 1: .*UTF-8"),
        ("a.csv", "id;input;expected\n1;a;1,234\n", "line 2: '1,234'"),
        ("a.csv", "id,question\n1,a\n", "columns are `id`, `question`; name one with --expected-field"),
        ("a.csv", "kind,body,gold_label\nquestion,a,1\n", "columns are `kind`, `body`, `gold_label`.*--input-field"),
        ("a.csv", "question,answer,target\na,1,2\n", "`answer`, `target` are ambiguous.*--expected-field"),
        ("a.csv", "instruction,input,answer\nAdd 1 and 2.,,3\n", "line 2: `input` is empty"),
        ("a.json", ARRAY[:-9], "not valid UTF-8 JSON"),
        ("a.json", '[{"input": "a", "input": "b"}]', "`input` twice"),
        ("a.json", f'{{"dev": {ARRAY}, "train": {ARRAY}}}', "`dev`, `train`; choose one with --table"),
        ("a.json", json.dumps([{"input": "x" * 999}]), "item 1: .*EVALFLEET_MAX_ROW"),
        ("a.yaml", "- &a {input: [*a, *a]}", "item 1: .*EVALFLEET_MAX_ROW"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "truncated or corrupt"),
        ("a.zip", build_zip({"a.csv": TABLE, "b.csv": TABLE}), "`a.csv`, `b.csv`; extract it"),
        ("a.parquet", b"PAR1 truncated", "not a readable Parquet file"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", "id,input,expected\n", "has no rows"),
        ("a.jsonl", LINES + '\n{"id": 3, "inp', "line 4: "),
        ("a.jsonl", LINES + "[1]", "line 3: .*JSON list"),
        ("a.jsonl", LINES + '{"id": 3, "input": "\\ud800", "expected": 1}', "line 3: a .u escape"),
        ("a.jsonl", LINES + '{"id": 3, "input": "x"}', "line 3: this row has no `expected`"),
        ("a.jsonl", LINES + '{"id": 3, "input": "x", "expected": "many"}', "line 3: .* not a number"),
        ("a.jsonl", LINES + json.dumps({"id": 3, "input": "x" * 999}), "line 3: .*EVALFLEET_MAX_ROW"),
        ("a.csv", TABLE + '8,"' + "x\n" * 999 + '",1', "line 5: .*EVALFLEET_MAX_ROW"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_an_invalid_file_is_rejected_with_its_line_number(tmp_path, name, content, pattern):
    with pytest.raises(UsageError, match=pattern):
        parse_rows(tmp_path, name, content, "number", max_row=500)


@pytest.mark.parametrize("name", ["expect", "Model Answer", "gold_label"])
def test_a_misnamed_expected_column_is_rejected(tmp_path, name):
    with pytest.raises(UsageError, match=f"line 2: this row has `{name}` and no `expected`"):
        parse_rows(tmp_path, "a.csv", TABLE.replace("expected", name))
    assert read_rows(tmp_path / "a.csv", expected=name)[0].expected == "1.10"
    assert read_rows(tmp_path / "a.csv", expected="none")[0].expected == ""
    assert parse_rows(tmp_path, "a.csv", "id,input,topic\n1,a,b\n") == [("1", "a", "")]


def test_parquet_values_become_json_values(tmp_path):
    columns = {
        "question": [[{"role": "user", "content": "a"}]],
        "answer": pyarrow.array([0.1], pyarrow.float32()),
        "day": [datetime.date(2024, 1, 2)],
        "weight": [float("nan")],
        "__index_level_0__": [7],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    [row] = read_rows(tmp_path / "a.parquet")
    assert (row.is_chat, row.expected, row.fields) == (True, "0.1", {"day": "2024-01-02", "weight": None})
    assert read_rows(tmp_path / "a.parquet.gz") == [row]


def test_the_worksheet_with_a_header_is_read_and_two_need_table(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Cases")
    for cells in (
        ["Title"],
        [],
        ["ID", "Question", "Answer"],
        [1, "a", 0.1 + 0.2],
        [],
        [2, "b", datetime.date(2024, 1, 2)],
    ):
        sheet.append(cells)
    workbook.save(path := tmp_path / "a.xlsx")
    assert [(row.id, row.expected) for row in read_rows(path)] == [("1", "0.3"), ("2", "2024-01-02")]
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(UsageError, match="--table"):
        read_rows(path)
    assert len(read_rows(path, table="Cases")) == 2


@pytest.mark.parametrize(
    ("module", "extra", "content"),
    [("pyarrow", "parquet", b"PAR1"), ("openpyxl", "xlsx", build_zip({"[Content_Types].xml": ""}))],
    ids=["parquet", "xlsx"],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra, content):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"evalfleet\[{extra}\]"):
        parse_rows(tmp_path, "a", content)


def test_derived_ids_survive_reordering_and_conversion_and_number_duplicates(tmp_path):
    rows = parse_rows(tmp_path, "a.csv", "question,answer,level\na,1,2\na,1,3\nb,2,\nb,2,\n")
    ids = [row_id for row_id, _, _ in rows]
    assert (len(set(ids)), ids[3]) == (4, f"{ids[2]}-2")
    records = [{"answer": 2, "question": "b"}] * 2 + [
        {"level": level, "answer": 1, "question": "a"} for level in (3, 2)
    ]
    assert parse_rows(tmp_path, "a.json", json.dumps(records)) == [rows[2], rows[3], rows[1], rows[0]]


def test_a_dotted_path_names_a_nested_value_and_hides_its_siblings(tmp_path):
    (path := tmp_path / "a.json").write_text('{"question": "a", "answers": {"text": ["x"], "start": [3]}}')
    [row] = read_rows(path, expected="answers.text")
    assert (row.expected, row.is_list, row.fields) == ('["x"]', True, {})


def test_the_final_reply_of_a_transcript_is_the_expected_value(tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    [(_, text, expected)] = parse_rows(tmp_path, "a.jsonl", json.dumps({"messages": messages}), "exact")
    assert (json.loads(text), expected) == (messages[:1], "b")


@pytest.mark.parametrize("qrels", ["query-id\tcorpus-id\tscore\n2\td1\t2\n2\td2\t0\n", "2 0\td1\t2\n2 0 d2 0\n"])
def test_qrels_select_the_queries_and_give_their_grades(tmp_path, qrels):
    (queries := tmp_path / "queries.jsonl").write_text('{"_id": "1", "text": "a"}\n{"_id": "2", "text": "b"}')
    (path := tmp_path / "test.tsv").write_text(qrels)
    assert [(row.id, row.input, row.expected) for row in read_rows(queries, "rank", qrels=path)] == [
        ("2", "b", '{"d1": 2}')
    ]
    path.write_text(f"{qrels}9\td1\t1\n")
    with pytest.raises(UsageError, match="the query '9'"):
        read_rows(queries, "rank", qrels=path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'body,__expected1,__expected2\nhi,"icontains-any: ahoy, arr",not-contains:{{body}}!\n'),
        (
            "a.yaml",
            "- vars: {body: hi}\n  assert:\n  - {type: icontains-any, value: [ahoy, arr]}\n"
            "  - {type: not-contains, value: '{{body}}!'}\n",
        ),
    ],
)
def test_promptfoo_assertions_all_apply_and_unsupported_ones_are_rejected(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    [row] = read_rows(path, "exact")
    assert (row.input, row.fields) == ("hi", {})
    assert [match_output("exact", row, text).passed for text in ("Ahoy!", "Arr, hi!", "hi")] == [True, False, False]
    path.write_text(content.replace("not-contains", "javascript"))
    with pytest.raises(UsageError, match=r"javascript.*--verifier-model"):
        read_rows(path, "exact")


def test_a_cell_over_the_csv_field_limit_is_read_and_the_limit_is_restored(tmp_path):
    limit = csv.field_size_limit()
    assert parse_rows(tmp_path, "a.csv", f"id,input\n1,{'x' * (limit + 1)}\n") == [("1", "x" * (limit + 1), "")]
    assert csv.field_size_limit() == limit


CELLS = st.text(st.sampled_from('ab ,;|\t"\n\\é\u2028{'), max_size=8)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_csv_and_jsonl_round_trip(tmp_path_factory, cells, delimiter):
    directory, rows = tmp_path_factory.mktemp("rows"), [(f"0{index}", *pair) for index, pair in enumerate(cells)]
    with (directory / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "input", "expected"), *rows])
    lines = (json.dumps(dict(zip(("id", "input", "expected"), row, strict=True)), ensure_ascii=False) for row in rows)
    assert parse_rows(directory, "a.csv", (directory / "a.csv").read_bytes()) == rows
    assert parse_rows(directory, "a.jsonl", "\n".join(lines)) == rows
