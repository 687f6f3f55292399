"""Every format gives the same documents, however it was saved, or says what is wrong and where."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from peer.data import decoding
from peer.data.conversations import MAX_RECORD_CHARACTERS
from peer.data.records import documents
from peer.errors import BadInput

TEXTS = ["NA", "007", ' a, b; "c"\t|\n\nnaïve 🙂\u2028\x85 ', "null", "[{\\"]
COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": lambda data: bz2.compress(data, 1),
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def as_jsonl(texts, field="text", **options):
    return "".join(
        json.dumps({"id": -1.5e9, field: text, "m": {"text": None}}, **options) + "\n" for text in texts
    )


def as_array(texts, **options):
    return json.dumps([{"text": text, "ok": False} for text in texts], **options)


def as_csv(texts, field="text", separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([("id", field), *enumerate(texts)])
    return out.getvalue()


def as_parquet(texts, field="text", **others):
    out = io.BytesIO()
    parquet.write_table(pa.table({field: texts, **others}), out, row_group_size=max(2, len(texts) // 20))
    return out.getvalue()


FORMATS = {
    ".jsonl": lambda texts: as_jsonl(texts).encode(),
    ".json": lambda texts: as_array(texts).encode(),
    ".csv": lambda texts: as_csv(texts).encode(),
    ".parquet": as_parquet,
}
NOISE = [random.Random(n).randbytes(500).hex() for n in range(1500)]


def read(name, content, encoding="utf-8"):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    texts = ["".join(document) for document in documents(file, name, encoding, "text")]
    assert not file.closed
    return texts


@pytest.mark.parametrize("packing", COMPRESS)
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_and_compression_gives_the_same_documents(kind, packing):
    content = FORMATS[kind]([*TEXTS, "", " \n", "a\r\nb"])
    assert read(f"My [1].v2{kind}{packing}".upper(), COMPRESS[packing](content)) == [*TEXTS, "a\nb"]


@pytest.mark.parametrize("packing", COMPRESS)
def test_text_is_one_document_even_in_joined_archives(packing):
    assert read(f"a{packing}", COMPRESS[packing](b"one\r\n") + COMPRESS[packing](b"\ntwo")) == [
        "one\n\ntwo\n"
    ]


SAVED = {
    "lines.json": as_jsonl(TEXTS),
    "raw.ndjson": as_jsonl(TEXTS, ensure_ascii=False).rstrip(),
    "blank-lines.jsonl": "\n" + as_jsonl(TEXTS).replace("\n", "\n \n"),
    "joined.jsonl": as_jsonl(TEXTS[:2]) + "\ufeff" + as_jsonl(TEXTS[2:]),
    "case.jsonl": as_jsonl(TEXTS, "Text"),
    "indented.json": as_array(TEXTS, indent=2),
    "array.jsonl": as_array(TEXTS),
    "case.csv": as_csv(TEXTS, " TEXT "),
    "semicolons.csv": as_csv(TEXTS, separator=";"),
    "hint.csv": "sep=;\n" + as_csv(TEXTS, separator=";"),
    "tabs.csv": as_csv(TEXTS, separator="\t"),
    "tabs.tsv": as_csv(TEXTS, separator="\t"),
    "pipes.csv": as_csv(TEXTS, separator="|"),
    "spaced.csv": "id, text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS),
    "blank-rows.csv": "\n,\n" + as_csv(TEXTS).replace("\n1,", "\n\n \n,\n,,\n1,") + "\n",
    "unended.csv": as_csv(TEXTS).rstrip(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_documents(name, monkeypatch):
    windows = SAVED[name].replace("\n", "\r\n")
    for piece_bytes in (1, 7, 1 << 16):
        monkeypatch.setattr(decoding, "PIECE_BYTES", piece_bytes)
        for content in (SAVED[name], windows.encode("utf-8-sig"), windows.encode("utf-16")):
            assert read(name, content) == TEXTS


def test_less_usual_files_that_are_clear_are_read():
    assert read("a.json", '{\n "text": "one"\n}') == read("a.csv", "text\none") == ["one"]
    assert read("a.json", "[ ]") == read("a.jsonl", "") == read("a.csv", "\n") == []
    assert read("a.csv", "Text,text\nno,yes") == read("a.csv", "a,b,c;text\n1,5;yes") == ["yes"]
    assert read("a.csv.gz", gzip.compress("text\ncafé".encode("cp1252")), "windows-1252") == ["café"]
    assert read("a.parquet.gz", as_parquet(pa.array(TEXTS).dictionary_encode(), "Text")) == TEXTS
    assert read("a.csv", as_csv(["x" * 200_000])) == read("a.json", as_array(["x" * 200_000])) != []


def test_a_quote_in_a_tsv_file_that_cannot_be_quoting_is_text():
    assert read("a.tsv", 'id\ttext\n1\t"Mind the ice," she said.\n2\tA 12" net.\n3\t"a ""b"""\n') == [
        '"Mind the ice," she said.',
        'A 12" net.',
        'a "b"',
    ]
    assert read("a.tsv", as_csv(["if a:\n\tb"], separator="\t")) == ["if a:\n\tb"]


@pytest.mark.parametrize("content", [b"caf\xe9", b"a\0b"])
def test_a_streamed_file_gets_no_advice_on_flags_that_it_ignores(content):
    with pytest.raises(BadInput, match=r"a\.txt, line 1: .*must be text in UTF-8") as raised:
        read("a.txt", content, None)
    assert "--" not in str(raised.value)


GOOD = '{"text": "fine"}\n'
REFUSED = [
    ("a.jsonl", GOOD + '{"text": 7}', r"line 2 \(record 2\): field 'text' is not a string"),
    ("a.jsonl", GOOD + '\n{"text": null}', "line 3 .*is null"),
    ("a.jsonl", GOOD + '{"id": 1, "body": ""}', "line 2 .*are: 'id', 'body'.*data.text_field"),
    ("a.jsonl", '{"text": "a", "text": "b"}', "2 fields are called"),
    ("a.jsonl", GOOD + '{"text": "cu', "line 2 .*cut short"),
    ("a.jsonl", GOOD + '{"text": "cu\n' + GOOD * 9, "line 2 .*not valid JSON"),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}', r"line 2 .*\\ud83d.*surrogate"),
    ("a.jsonl", GOOD + '"text"', "line 2: expected a record"),
    ("a.jsonl", GOOD.encode() + b'{"text": "\xe9"}', "line 2: byte 0xe9.*--encoding"),
    ("a.jsonl", '{"text": ' + "[" * 100_000, "nested too deeply"),
    ("a.json", "[" + GOOD, "line 2: .*the file ends"),
    ("a.json", "[" + GOOD + GOOD + "]", "line 2: expected a comma"),
    ("a.csv", "id;body\n1;a\n", "line 1: .*are: 'id', 'body'"),
    ("a.csv", "Report,\nid,text\n1,a\n", "line 1: .*remove any title"),
    ("a.csv", "Text,TEXT\na,b\n", "2 fields are called"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 fields, and the header has 2"),
    ("a.csv", "text,id\na,1\nb", "line 3: the row has 1 fields"),
    ("a.csv", "text\none, two\n", "line 2: the row has 2 fields"),
    ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: .*quotes don't balance"),
    ("a.csv", 'id,text\n1,"open\n2,"b"\n', "line 2: .*quotes don't balance"),
    ("a.tsv", 'id\ttext\n1\t"Ice\n2\tNewts\n3\t12"\n4\tFrogs\n', r'line 2: .*a quote \("\), which joins 3'),
    ("a.tsv", 'id\ttext\n1\ta\n2\t"cut', "line 3: .*quotes don't balance"),
    ("a.parquet", as_parquet(["a"], "body", id=[1]), "are: 'body', 'id'"),
    ("a.parquet", as_parquet(["a", "b", None]), "row 3: .*is null"),
    ("a.parquet", as_parquet([7]), "row 1: .*not a string"),
    ("a.parquet", as_parquet(pa.array([b"a", b"\xe9"]).view(pa.string())), "row 2: .*not valid UTF-8"),
    ("a.parquet", as_parquet(TEXTS)[:-9], "cut short"),
    ("a.parquet", b"", "cut short"),
    *[(f"a{kind}", COMPRESS[kind](NOISE[0].encode())[:-9], "cut short") for kind in COMPRESS if kind],
    *[(f"a.csv{kind}", "text\nnot packed\n", f"not a {kind} file") for kind in COMPRESS if kind],
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[f"{n} {m}" for n, _, m in REFUSED])
def test_what_is_ambiguous_is_refused_with_its_place(name, content, message):
    with pytest.raises(BadInput, match=f"^{name}.*{message}"):
        read(name, content)


class Download(io.BytesIO):
    """Gives little at a time, and fails once more than `limit` bytes have been read."""

    def __init__(self, content, limit, error=None):
        super().__init__(content)
        self.left, self.error = limit, error or AssertionError("read too much")

    def read(self, size=-1):
        data = super().read(min(size, 5000))
        self.left -= len(data)
        if self.left < 0:
            raise self.error
        return data


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", b'{"text": "', b"x"), ("a.csv", b"text\n", b"x"), ("a.csv", b'text\n"', b"x" * 999 + b"\n")],
    ids=["json", "line", "open quote"],
)
def test_a_huge_record_is_refused_before_its_end(name, start, filler):
    content = start + filler * (3 * MAX_RECORD_CHARACTERS // len(filler))
    with pytest.raises(BadInput, match=r"line [12].*limit of 16,000,000 characters"):
        list(documents(Download(content, 2.1 * MAX_RECORD_CHARACTERS), name, "utf-8", "text"))


def test_a_huge_parquet_value_is_refused():
    with pytest.raises(BadInput, match=r"row 1.*limit"):
        read("a.parquet", as_parquet(["x" * (MAX_RECORD_CHARACTERS + 1)]))


@pytest.mark.parametrize(
    ("kind", "packing"), [*((kind, "") for kind in FORMATS), *((".jsonl", each) for each in COMPRESS if each)]
)
def test_reading_is_lazy_and_the_files_own_errors_pass_through(kind, packing):
    content = COMPRESS[packing](FORMATS[kind](NOISE))
    for error in (OSError("outage"), EOFError(), ValueError(), KeyboardInterrupt()):
        found = documents(Download(content, 250_000, error), f"a{kind}{packing}", "utf-8", "text")
        assert "".join(next(found)) == NOISE[0]
        with pytest.raises(type(error)) as raised:
            list(found)
        assert raised.value is error


def test_only_the_text_column_of_parquet_is_read():
    file = Download(as_parquet(["a"] * len(NOISE), other=NOISE), 100_000)
    assert len(list(documents(file, "a.parquet", "utf-8", "text"))) == len(NOISE)


def test_a_partly_read_parquet_file_does_not_hang_the_exit(tmp_path):
    (tmp_path / "a.parquet").write_bytes(as_parquet(NOISE))
    script = """
import sys
from peer.data.records import documents
found = documents(open(sys.argv[1], "rb"), "a.parquet", "utf-8", "text")
next(found)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.parquet"], check=True, timeout=60)


@pytest.mark.parametrize(
    "saved", [b"a\n\nb", b"a\n\nb\n", b"\r\n\r\na\r\n\r\nb\r\n\r\n", b"a\n\nb" + b"\n" * 3_000_000], ids=len
)
def test_blank_lines_around_a_text_make_no_difference(saved):
    assert ["".join(document) for document in documents(io.BytesIO(saved), "a.txt", "utf-8", "text")] == [
        "a\n\nb\n"
    ]
