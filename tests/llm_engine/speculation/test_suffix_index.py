import random

from llm_engine.speculation.suffix_index import Match, RecentOutputs, SuffixProposer, as_text, longest_match

DOCUMENT = random.Random(0).sample(range(50_000, 60_000), 200)  # Some of these are surrogates as characters.


def proposer(prompt, prediction=(), recent=None, scope=b""):
    return SuffixProposer(prompt, prediction, recent or RecentOutputs(), scope)


def draft(proposer, token_ids, most=8, **options):
    return proposer.propose(token_ids, most, 0.0, **options).token_ids


def test_the_longest_match_is_that_of_a_brute_force_search():
    chance = random.Random(0)
    for _ in range(2000):
        text, suffix = ("".join(chance.choices("abc", k=chance.randint(1, most))) for most in (60, 8))
        matches = [
            Match(length, end)
            for end in range(len(text))
            for length in range(1, len(suffix) + 1)
            if text[:end].endswith(suffix[-length:])
        ]
        assert longest_match(text, suffix, Match(0, 0)) == max(matches, default=Match(0, 0))


def test_a_copy_is_followed_through_an_edit_and_a_longer_match_promises_more():
    copying = proposer(DOCUMENT)
    early = copying.propose(DOCUMENT + DOCUMENT[:2], 8, 0.0)
    late = copying.propose(DOCUMENT + DOCUMENT[:50], 8, 0.0)
    assert (early.token_ids, late.token_ids) == (DOCUMENT[2:10], DOCUMENT[50:58])
    assert early.chances == sorted(early.chances, reverse=True)
    assert early.chances[0] < late.chances[-1]
    assert draft(copying, [*DOCUMENT, *DOCUMENT[:50], 7]) == []
    assert draft(copying, [*DOCUMENT, *DOCUMENT[:50], 7, DOCUMENT[51]]) == DOCUMENT[52:60]


def test_a_cycle_is_continued_past_the_present():
    assert draft(proposer([9, 1, 2]), [9, 1, 2, 3, 1, 2]) == [3, 1, 2, 3, 1, 2, 3, 1]


def test_a_prediction_is_trusted_from_its_first_token_and_ends_with_its_last():
    predicting = proposer(DOCUMENT[:100], prediction=DOCUMENT[150:156])
    proposal = predicting.propose([*DOCUMENT[:100], DOCUMENT[150]], 8, 0.5)
    assert proposal.token_ids == DOCUMENT[151:156]


def test_forced_tokens_are_certain_and_the_index_goes_on_from_them():
    proposal = proposer(DOCUMENT).propose([*DOCUMENT, 1], 5, 0.0, forced=DOCUMENT[20:22])
    assert (proposal.token_ids, proposal.chances[:2]) == (DOCUMENT[20:25], [1, 1])
    assert proposal.chances[2] < 1


def test_guesses_that_keep_failing_are_no_longer_proposed():
    chance, token_ids = random.Random(0), [0]
    guessing, lengths = proposer(token_ids), []
    for _ in range(600):
        token_ids.append(chance.randrange(20))
        lengths.append(len(guessing.propose(token_ids, 8, 0.3).token_ids))
    assert sum(lengths[300:]) < 15, "it has a guess at every step, and one in twenty is right"


def test_an_output_serves_later_sequences_of_its_own_scope_only():
    recent = RecentOutputs()
    proposer([1, 2], recent=recent, scope=b"ours").close([1, 2, *DOCUMENT])
    for scope, wanted in ((b"ours", DOCUMENT[24:32]), (b"theirs", [])):
        assert draft(proposer([3], recent=recent, scope=scope), [3, *DOCUMENT[20:24]]) == wanted


def test_the_recent_outputs_keep_within_their_bound_and_the_oldest_go_first():
    recent = RecentOutputs(max_tokens=800)
    outputs = [as_text(range(100 * number, 100 * number + 100)) for number in range(50)]
    for number, output in enumerate(outputs):
        recent.add(bytes([number]), output)
    found = [recent.find(bytes([number]), output[:50]) for number, output in enumerate(outputs)]
    assert found == [""] * 42 + outputs[42:]
    assert sum(map(len, recent._latest.values())) <= 800
    assert len(recent._latest) == 8
