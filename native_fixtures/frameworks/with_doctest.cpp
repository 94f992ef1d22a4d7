#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include "words.h"

TEST_CASE("short_word") { CHECK(word_length("ant") == 3); }
TEST_CASE("leak") { CHECK(word_initial("ant") == 'a'); }
TEST_CASE("wrong_answer") { CHECK(word_length("ant") == 4); }
TEST_CASE("overflow") { CHECK(word_length("aardvark") == 8); }
TEST_CASE("long_hash") { CHECK(word_hash("antelope") != 0); }
TEST_CASE("short_hash") { CHECK(word_hash("ant") != 0); }
TEST_CASE("long_hash_again") { CHECK(word_hash("anteater") != 0); }
TEST_CASE("null_word") { CHECK(first_letter(nullptr) == 0); }
TEST_CASE("last") { CHECK(word_length("") == 0); }
TEST_CASE("unfinished" * doctest::skip()) { FAIL("unfinished"); }

TEST_CASE("-words::length, of \"é\" [2] \\ ~*?") { CHECK(word_length("é") == 2); }
TEST_CASE("expected_failure" * doctest::should_fail()) { CHECK(word_length("ant") == 4); }

TEST_SUITE("names may repeat") {
    TEST_CASE("overflow") { CHECK(word_length("ant") == 3); }
}
