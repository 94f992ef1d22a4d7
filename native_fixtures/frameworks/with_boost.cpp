#define BOOST_TEST_MODULE words
#include <boost/test/unit_test.hpp>

#include "words.h"

BOOST_AUTO_TEST_SUITE(Words)
BOOST_AUTO_TEST_CASE(short_word) { BOOST_CHECK_EQUAL(word_length("ant"), 3); }
BOOST_AUTO_TEST_CASE(leak) { BOOST_CHECK_EQUAL(word_initial("ant"), 'a'); }
BOOST_AUTO_TEST_CASE(wrong_answer) { BOOST_CHECK_EQUAL(word_length("ant"), 4); }
BOOST_AUTO_TEST_CASE(overflow) { BOOST_CHECK_EQUAL(word_length("aardvark"), 8); }
BOOST_AUTO_TEST_CASE(long_hash) { BOOST_CHECK_NE(word_hash("antelope"), 0); }
BOOST_AUTO_TEST_CASE(short_hash) { BOOST_CHECK_NE(word_hash("ant"), 0); }
BOOST_AUTO_TEST_CASE(long_hash_again) { BOOST_CHECK_NE(word_hash("anteater"), 0); }
BOOST_AUTO_TEST_CASE(null_word) { BOOST_CHECK_EQUAL(first_letter(nullptr), 0); }
BOOST_AUTO_TEST_CASE(last) { BOOST_CHECK_EQUAL(word_length(""), 0); }
BOOST_AUTO_TEST_CASE(unfinished, *boost::unit_test::disabled()) { BOOST_FAIL("unfinished"); }
BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_CASE(expected_failure, *boost::unit_test::expected_failures(1)) {
    BOOST_CHECK_EQUAL(word_length("ant"), 4);
}
