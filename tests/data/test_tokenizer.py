"""The saved tokenizer must agree with the corpus, or an exported model gets ids that it never saw."""

from transformers import AutoTokenizer

from peer.data.tokenizer import byte_tokenizer
from peer.data.tokens import END_MARK, tokenize

# Every byte that UTF-8 can hold, and text that tokenizers like to tidy.
CODES = [*range(0x800), 0x800, *range(0x1000, 0xD001, 0x1000), 0xE000, *range(0xF000, 0x110000, 0x8000)]
TEXT = " it 's  e\u0301 <|endoftext|> ." + "".join(map(chr, CODES))


def test_ids_are_the_corpus_ids_before_and_after_saving(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    for tokenizer in (byte_tokenizer(), AutoTokenizer.from_pretrained(tmp_path, local_files_only=True)):
        ids = tokenizer(TEXT)["input_ids"]
        assert ids == list(TEXT.encode())
        assert [*ids, tokenizer.eos_token_id] == tokenize(TEXT.encode() + END_MARK).tolist()
        assert tokenizer.decode(ids) == TEXT
        assert (len(tokenizer), tokenizer.eos_token_id) == (257, 256)
