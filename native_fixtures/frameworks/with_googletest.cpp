#include <gtest/gtest.h>

#include "words.h"

TEST(Words, short_word) { EXPECT_EQ(word_length("ant"), 3); }
TEST(Words, leak) { EXPECT_EQ(word_initial("ant"), 'a'); }
TEST(Words, wrong_answer) { EXPECT_EQ(word_length("ant"), 4); }
TEST(Words, overflow) { EXPECT_EQ(word_length("aardvark"), 8); }
TEST(Words, long_hash) { EXPECT_NE(word_hash("antelope"), 0); }
TEST(Words, short_hash) { EXPECT_NE(word_hash("ant"), 0); }
TEST(Words, long_hash_again) { EXPECT_NE(word_hash("anteater"), 0); }
TEST(Words, null_word) { EXPECT_EQ(first_letter(nullptr), 0); }
TEST(Words, last) { EXPECT_EQ(word_length(""), 0); }
TEST(Words, DISABLED_unfinished) { FAIL(); }
TEST(Words, not_here) { GTEST_SKIP() << "needs a dictionary"; }

class Lengths : public testing::TestWithParam<const char *> {};
TEST_P(Lengths, are_positive) { EXPECT_GT(word_length(GetParam()), 0); }
INSTANTIATE_TEST_SUITE_P(Animals, Lengths, testing::Values("bee", "cat"));

TEST(Refusal, aborts) { EXPECT_DEATH(abort(), ""); }
TEST(Refusal, aborts_by_signal) { EXPECT_EXIT(abort(), testing::KilledBySignal(SIGABRT), ""); }
TEST(Refusal, dies_of_a_bug) { EXPECT_DEATH(word_length("aardvark"), ""); }
