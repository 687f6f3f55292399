"""Which text a corpus holds, whatever way it was saved or named, and what it refuses."""

import gzip
import hashlib
import json
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from peer.data import corpus as corpus_module
from peer.data import decoding
from peer.data.corpus import LARGE_TOKENS, Corpus, open_corpus, open_packed
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from tests.data.samples import bpe_bundle, word_bundle

TEXT = "".join(f"Line {n}: naïve café, “quoted”.\n" for n in range(100))
OTHER = "".join(f"Zeile {n} 日本語 🙂\n" for n in range(50))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content=TEXT):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def corpus_of(*paths, encoding="utf-8", seq_len=8, **options):
    return open_corpus(paths, encoding, seq_len, Path("cache"), **options)


def entries(kind="tokens"):
    return sorted(Path("cache").glob(f"*-*.{kind}"))


def all_tokens():
    (entry,) = entries()
    return np.fromfile(entry, "<u2").tolist()


def test_documents_are_packed_in_the_order_of_their_digests():
    corpus = corpus_of(write("a.txt"), write("b.txt", OTHER))
    by_digest = {hashlib.sha256(each.encode() + b"\xff").digest(): each for each in (TEXT, OTHER)}
    first, second = (by_digest[digest].encode() for digest in sorted(by_digest))
    assert all_tokens() == [*first, 256, *second, 256]
    assert corpus.tokens == len(first) + len(second) + 2
    assert corpus.text_path.read_bytes() == first + b"\xff" + second + b"\xff"
    assert corpus.digest == hashlib.sha256(corpus.text_path.read_bytes()).hexdigest()


def test_golden_digest():
    assert corpus_of(write("a.txt"), write("b.txt", OTHER)).digest == (
        "faefc231fe94daabdd4fa23a95928698f9e9394255bfb82dfbc9a24f4f1c982b"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["d/sub/a.txt", "d/z [1].TXT"],
        ["d"],
        ["d/**/*.*"],
        ["d/**"],
        ["d", "d/sub/a.txt", "./d/sub/../sub/a.txt", "d/s*"],
        ["d", "copy.txt"],
        ["~/d"],
    ],
)
def test_names_places_and_order_do_not_matter(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = corpus_of(write("a.txt"), write("b.txt", OTHER))
    write("d/z [1].TXT"), write("d/sub/a.txt", OTHER), write("copy.txt")
    write("d/.hidden", "secret"), write("d/.git/index", b"\0"), write("d/sub/__init__.py", "")
    corpus = corpus_of(*arguments)
    assert (corpus.digest, corpus.tokens) == (expected.digest, expected.tokens)
    assert np.array_equal(corpus.validation(), expected.validation())


def test_brackets_in_an_existing_name_are_not_a_glob():
    write("1.txt", OTHER), write("1/a.txt", OTHER)
    expected = corpus_of(write("a.txt")).digest
    assert corpus_of(write("[1].txt")).digest == expected
    write("[1]/a.txt")
    assert corpus_of("[1]/*.txt").digest == expected


def test_linked_folders_are_followed_but_not_in_circles():
    write("d/a.txt"), write("e/b.txt", OTHER)
    os.symlink("../e", "d/link"), os.symlink("../d", "e/back")
    assert corpus_of("d").digest == corpus_of("d/a.txt", "e/b.txt").digest


@pytest.mark.parametrize("piece_bytes", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.encode("utf-8-sig"), "windows-1252"),
        (b"\xff\xfe" + TEXT.replace("\n", "\r\n").encode("utf-16-le"), "utf-8"),
        (b"\xfe\xff" + TEXT.encode("utf-16-be"), "utf-8"),
        (TEXT.encode("utf-16-le"), "utf-16le"),
        (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (TEXT.encode("cp1252"), "Windows-1252"),
    ],
    ids=["bom", "bom wins", "utf-16 crlf", "utf-16be", "utf-16 named", "crlf", "cr", "cp1252"],
)
def test_a_file_as_people_save_it_gives_the_clean_tokens(content, encoding, piece_bytes, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_BYTES", piece_bytes)
    corpus_of(write("a.txt", content), encoding=encoding)
    assert all_tokens() == [*TEXT.encode(), 256]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "a.txt is empty"),
        ("a.txt", b"one\ntwo\0", "a.txt, line 2: .*binary"),
        ("a.txt", "plain".encode("utf-16-le"), "--encoding utf-16le"),
        ("a.txt", TEXT.encode("utf-32"), "binary"),
        ("a.txt", gzip.compress(TEXT.encode()), "not valid utf-8"),
        ("a.txt", b"caf\xc3", "offset 3 is not valid"),
        ("a.txt.gz", TEXT, "a.txt.gz is .* not a .gz file"),
        ("a.csv", "text\n", "a.csv is empty"),
        ("a.tar.gz", TEXT, "is an archive"),
        ("a.PDF", TEXT, "is a .pdf file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_file_is_refused_beside_a_good_one(name, content, message):
    with pytest.raises(BadInput, match=message):
        corpus_of(write("good.txt"), write(name, content))
    assert not Path("cache").exists() or not entries("*")


@pytest.mark.parametrize("piece_bytes", [5, 1 << 20])
def test_an_invalid_byte_is_placed(piece_bytes, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_BYTES", piece_bytes)
    before = TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    with pytest.raises(BadInput, match=rf"a.txt, line 101: byte 0xe9 at offset {len(before)} .*--encoding"):
        corpus_of(write("a.txt", before + b"\xe9 and on\n"))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("missing.txt", "missing.txt does not exist"),
        ("*.md", r"No file matches \*.md"),
        ("", "--data is empty"),
        ("hidden", "holds no files"),
        ("blank", "no text in .*blank"),
        ("mixed", "b.pdf is a .pdf file"),
        ("pipe", "not a file"),
        ("broken", "broken link"),
    ],
)
def test_a_bad_path_is_refused(argument, message):
    write("hidden/.a"), write("blank/a.txt", ""), write("mixed/a.txt"), write("mixed/b.pdf")
    os.mkfifo("pipe"), os.symlink("gone", "broken")
    with pytest.raises(BadInput, match=message):
        corpus_of(argument)


def test_an_unreadable_file_is_named(monkeypatch):
    def refuse(path, *args, real=Path.open):  # root can read a file of any mode
        if path.name == "a.txt":
            raise PermissionError(13, "Permission denied")
        return real(path, *args)

    write("a.txt")
    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(BadInput, match=r"a\.txt: Permission denied"):
        corpus_of("a.txt")


def test_an_unknown_encoding_is_refused():
    with pytest.raises(BadInput, match="--encoding klingon"):
        corpus_of(write("a.txt"), encoding="klingon")


def test_too_little_text_says_how_much_is_needed():
    assert len(corpus_of(write("a.txt", "x" * 1278), seq_len=128).validation()) == 1
    with pytest.raises(BadInput, match=r"1,279 tokens.*at least 1,280"):
        corpus_of(write("a.txt", "x" * 1277), seq_len=128)


@pytest.mark.parametrize(
    ("count", "seq_len", "held"), [(10, 2, 1), (19, 2, 1), (203, 2, 20), (1400, 128, 128), (25, 20_000, 1)]
)
def test_each_sequence_is_held_out_or_in_one_unit(count, seq_len, held):
    corpus = Corpus(
        "", np.repeat(np.arange(count + 1, dtype=np.uint16), seq_len)[:-1], seq_len, use="hold out"
    )
    validation = corpus.validation()
    assert (validation.shape, validation.dtype) == ((held, seq_len), np.int64)
    units = [corpus.unit(index) for index in range(corpus.units)]
    assert all(1 <= len(unit) <= 4 for unit in units)
    assert sorted(np.concatenate([validation, *units])[:, 0]) == list(range(count))
    assert np.diff([0, *validation[:, 0], count]).max() <= count / held + 1


@pytest.mark.parametrize("tokens", [160, 161, 175, 3333])
def test_every_token_of_a_small_corpus_is_trained_on(tokens):
    corpus = Corpus("", np.arange(tokens, dtype=np.uint16), 16)
    trained = np.concatenate([corpus.unit(index) for index in range(corpus.units)])
    assert set(trained.ravel()) == set(range(tokens))
    assert (trained.shape, corpus.held_out) == ((-(-tokens // 16), 16), False)


def test_a_large_corpus_holds_text_out_unless_it_has_other_text_for_validation():
    tokens = np.zeros(LARGE_TOKENS, np.uint16)
    usual, whole = (Corpus("", tokens, 128, use=use) for use in ("train", "train on all"))
    assert (usual.held_out, whole.held_out) == (True, False)
    assert whole.trained == LARGE_TOKENS // 128 == usual.trained + len(usual.validation())


def test_peers_with_and_without_other_validation_text_divide_a_large_corpus_alike(monkeypatch):
    monkeypatch.setattr("peer.data.corpus.LARGE_TOKENS", 3333)
    tokens = np.arange(3333, dtype=np.uint16)
    usual, whole = (Corpus("", tokens, 16, use=use) for use in ("train", "train on all"))
    assert whole.units == usual.units
    units = [whole.unit(index) for index in range(whole.units)]
    assert all(set(usual.unit(index).ravel()) <= set(unit.ravel()) for index, unit in enumerate(units))
    assert (set(np.concatenate(units).ravel()), sum(map(len, units))) == (set(tokens), whole.trained)


def test_peers_that_start_together_pack_once(monkeypatch):
    calls = []
    monkeypatch.setattr(
        corpus_module, "pack", lambda *args, real=corpus_module.pack: calls.append(1) or real(*args)
    )
    write("a.txt", TEXT * 200)
    with ThreadPoolExecutor(4) as pool:
        assert len({corpus.digest for corpus in pool.map(corpus_of, ["a.txt"] * 4)}) == 1
    corpus_of("a.txt", seq_len=32)
    assert len(calls) == len(entries()) == 1


def test_a_change_is_noticed_and_replaces_only_its_own_entry():
    corpus_of(write("other.txt", OTHER))
    old = corpus_of(os.path.dirname(write("d/a.txt")))
    held_out = old.validation()
    changed = corpus_of(os.path.dirname(write("d/a.txt", TEXT.replace("Line", "Lane"))))
    grown = corpus_of(os.path.dirname(write("d/b.txt", OTHER)))
    assert len({old.digest, changed.digest, grown.digest}) == 3
    assert len(entries()) == len(entries("text")) == 2
    assert np.array_equal(old.validation(), held_out)


def test_another_encoding_is_not_served_from_the_cache():
    write("a.txt", "café " * 50)
    assert corpus_of("a.txt").digest != corpus_of("a.txt", encoding="latin1").digest


@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_a_cut_entry_is_made_again(kind):
    corpus_of(write("a.txt"))
    os.truncate(entries(kind)[0], 100)
    corpus = corpus_of("a.txt")
    assert corpus.tokens == corpus.text_path.stat().st_size == len(TEXT.encode()) + 1


def test_a_cache_that_cannot_be_written_is_named():
    write("cache")
    with pytest.raises(Failure, match="prepared text in cache"):
        corpus_of(write("a.txt"))


def test_a_large_file_is_never_whole_in_memory():
    write("a.txt", b"one line " * 3_000_000)
    tracemalloc.start()
    try:
        assert corpus_of("a.txt").tokens == 27_000_002  # with a last line feed and the end token
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_builtin_is_the_library_without_tests_packages_or_other_encodings(monkeypatch):
    write("lib/a.py"), write("lib/json/b.py", OTHER), write("lib/latin.py", b"caf\xe9 au lait")
    for name in ("site-packages/c.py", "test/c.py", "json/tests/c.py", "_sysconfigdata_x.py", "c.txt"):
        write(f"lib/{name}", "left out")
    monkeypatch.setattr("sysconfig.get_path", lambda name: "lib")
    assert corpus_of(encoding="latin1").digest == corpus_of("lib/a.py", "lib/json/b.py").digest


def test_builtin_is_large_and_needs_neither_torch_nor_transformers():
    script = """
import pathlib, sys
from peer.data.corpus import open_corpus
import peer.data.reader
corpus = open_corpus([], "utf-8", 128, pathlib.Path("cache"))
assert corpus.tokens > 5_000_000 and corpus.validation().shape == (128, 128)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def sequences(corpus):
    return np.concatenate(list(map(corpus.unit, range(corpus.units)))).tolist()


def test_the_digest_is_that_of_the_text_whatever_the_format_or_tokenizer():
    expected = corpus_of(write("a.txt")).digest
    write("blob", gzip.compress(json.dumps({"text": OTHER, "body": TEXT}).encode()))
    os.symlink("blob", "a.json.gz")
    assert corpus_of("a.json.gz").digest != expected
    assert corpus_of("a.json.gz", text_field="body").digest == expected
    assert corpus_of(write("a.csv", f'text\n"{TEXT}"')).digest == expected
    assert corpus_of("a.txt", tokenizer=Tokenizer(bpe_bundle())).digest == expected


def test_records_are_tokenized_with_an_end_token_after_each():
    tokenizer = Tokenizer(bpe_bundle())
    write("a.jsonl", "".join(json.dumps({"text": each}) + "\n" for each in (TEXT, OTHER)))
    corpus = corpus_of("a.jsonl", tokenizer=tokenizer)
    first, second = tokenizer.pretrained()([TEXT, OTHER])["input_ids"]
    assert all_tokens() == [*first, tokenizer.end_token, *second, tokenizer.end_token]
    assert corpus_of("a.jsonl").tokens == len((TEXT + OTHER).encode()) + 2 != corpus.tokens


def test_ids_above_65535_survive_the_cache():
    corpus = corpus_of(write("a.txt", "w69999 " * 100), tokenizer=Tokenizer(word_bundle(70_000)))
    assert np.unique(corpus.validation()).tolist() == [69_999]


def test_progress_is_reported_only_for_real_work():
    def reported(**options):
        calls = {}
        corpus_of("a.txt", progress=lambda label, *at: calls.setdefault(label, []).append(at), **options)
        return calls

    size = len(Path(write("a.txt", TEXT * 200)).read_bytes())
    calls = reported()
    assert [each[-1] for each in calls.values()] == [(size, size), *[(size + 1, size + 1)] * 2]
    assert all(len(each) > 2 and each == sorted(set(each)) for each in calls.values())
    assert not reported()
    assert list(reported(tokenizer=Tokenizer(word_bundle(10)))) == ["Tokenizing"]


@pytest.mark.parametrize("bundle", [None, bpe_bundle()], ids=["bytes", "bpe"])
def test_a_copy_of_the_packed_text_gives_the_same_corpus(bundle):
    ours = corpus_of(write("a.txt"), write("b.txt", OTHER), tokenizer=Tokenizer(bundle))
    copy = Path(write("fetched", ours.text_path.read_bytes()))
    theirs = open_packed(copy, ours.digest, 8, Path("theirs"), tokenizer=Tokenizer(bundle))
    assert (theirs.digest, theirs.text_path, sequences(theirs)) == (ours.digest, copy, sequences(ours))

    write("fetched", copy.read_bytes().replace(b"Line 7:", b"Line 7!"))
    with pytest.raises(Failure, match="does not match the corpus digest"):
        open_packed(copy, ours.digest, 8, Path("theirs"), tokenizer=Tokenizer(bundle))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"caf\xe9 \xff", "not valid UTF-8"),
        (b"caf\xc3\xff\xa9\xff", "not valid UTF-8"),
        (b"one\xfftwo", "middle of a document"),
        (b"", "middle of a document"),
    ],
)
def test_packed_text_is_checked_even_if_its_digest_matches(content, message):
    with pytest.raises(Failure, match=message):
        open_packed(Path(write("fetched", content)), hashlib.sha256(content).hexdigest(), 1, Path("cache"))
    assert not entries("*")
