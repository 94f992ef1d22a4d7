import pytest
import wordtable
import wordtable_fixed

both_forms = pytest.mark.parametrize("table", [wordtable, wordtable_fixed], ids=["broken", "fixed"])


def test_few_words():
    assert wordtable.count_distinct("to", "be", "or", "not", "to", "be") == 4


def test_short_key():
    assert wordtable.make_key("Hamlet") == "hamlet"


def test_short_word_has_a_bucket():
    assert wordtable.bucket_of("a") == 33


@both_forms
def test_many_words(table):
    assert table.count_distinct("to", "be", "or", "not", "be", "that", "is") == 6


@both_forms
def test_long_key(table):
    assert table.make_key("Honorificabilitudinitatibus") == "honorificabilitu"


@both_forms
def test_long_word_has_a_bucket(table):
    assert 0 <= table.bucket_of("outrageous") < 64
