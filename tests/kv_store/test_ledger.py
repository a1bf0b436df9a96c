from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from kv_store import Stored
from kv_store.ledger import Claim, Ledger


def claims(letters, keep=True):
    return [Claim(letter.encode(), 10, keep) for letter in letters]


def keys(letters):
    return [letter.encode() for letter in letters]


def hand_off(ledger, letters, keep=True):
    assert ledger.lease("request", claims(letters, keep), 1.0)
    for claim in claims(letters, keep):
        ledger.confirm(claim)
    for key in keys(letters):
        ledger.release("request", [key])


def test_the_least_recently_used_go_first_and_tails_before_heads():
    ledger = Ledger(60)
    hand_off(ledger, "abc")
    hand_off(ledger, "xyz")
    hand_off(ledger, "a")
    assert ledger.lease("new", claims("12345"), 1.0)
    assert ledger.take_deletes() == keys("cbzyx")


def test_a_lease_is_all_or_nothing_and_never_evicts_another():
    ledger = Ledger(40)
    hand_off(ledger, "x")
    assert ledger.lease("first", claims("abc"), 1.0)
    assert not ledger.lease("second", claims("abde"), 1.0)
    assert (ledger.leased_bytes, ledger.has(b"x"), ledger.take_deletes()) == (30, True, [])
    assert ledger.lease("second", claims("abd"), 1.0)


def test_a_tail_goes_with_its_last_lease_even_if_never_confirmed():
    ledger = Ledger(40)
    ledger.lease("first", claims("t", keep=False), 1.0)
    ledger.lease("second", claims("t", keep=False), 2.0)
    ledger.expire(1.5)
    assert ledger.take_deletes() == []
    ledger.expire(2.0)
    assert (ledger.take_deletes(), ledger.leased_bytes) == ([b"t"], 0)


def test_a_late_put_is_cached_or_deleted():
    ledger = Ledger(40)
    ledger.confirm(Claim(b"a", 10, keep=True))
    ledger.confirm(Claim(b"t", 10, keep=False))
    assert (ledger.has(b"a"), ledger.take_deletes()) == (True, [b"t"])


def test_a_new_lease_saves_an_evicted_chunk_but_not_a_damaged_one():
    ledger = Ledger(40)
    hand_off(ledger, "ab", keep=False)
    ledger.forget(b"b")
    ledger.lease("new", claims("ab"), 1.0)
    ledger.confirm(*claims("b"))
    assert (ledger.take_deletes(), ledger.has(b"b")) == ([b"b"], False)


def test_pins_outlast_eviction_and_leave_half_to_hand_offs():
    ledger = Ledger(40)
    assert ledger.pin(claims("ab"))
    assert not ledger.pin(claims("c"))
    for letters in ("ab", "cd", "ef"):
        hand_off(ledger, letters)
    assert [ledger.has(key) for key in keys("abce")] == [True, True, False, True]


def test_a_scan_is_adopted_newest_first_within_the_capacity():
    ledger = Ledger(30)
    hand_off(ledger, "kl")
    ledger.adopt([Stored(key, 10, used) for key, used in zip(keys("kabc"), (0, 3, 1, 2), strict=True)])
    assert ledger.take_deletes() == [b"b"]
    assert [ledger.has(key) for key in keys("klac")] == [True, False, True, True]


def test_a_cut_off_file_that_was_adopted_is_no_hit():
    ledger = Ledger(30)
    ledger.adopt([Stored(b"a", 3, 0.0)])
    ledger.lease("request", claims("a"), 1.0)
    assert (ledger.has(b"a"), ledger.take_deletes(), ledger.leased_bytes, ledger.cached_bytes) == (False, [b"a"], 10, 0)


CAPACITY = 24
SIZES = {bytes([n]): n + 1 for n in range(8)}
any_key = st.sampled_from(sorted(SIZES))
any_claim = st.builds(lambda key, keep: Claim(key, SIZES[key], keep), any_key, st.booleans())
any_owner = st.integers(0, 2)


def size(keys):
    return sum(SIZES[key] for key in set(keys))


class LedgerAndStore(RuleBasedStateMachine):
    """The ledger beside a plain model of who holds what, and of a store that obeys it."""

    def __init__(self):
        super().__init__()
        self.ledger = Ledger(CAPACITY)
        self.leases, self.expiries = {}, {}
        self.pins, self.store, self.bad = set(), set(), set()

    def leased(self):
        return set().union(*self.leases.values())

    def held(self):
        return self.leased() | self.pins

    @rule(owner=any_owner, claims=st.lists(any_claim, min_size=1, max_size=4), until=st.integers(0, 3))
    def lease(self, owner, claims, until):
        wanted = {claim.key for claim in claims}
        fits = size(self.held() | wanted) <= CAPACITY
        assert self.ledger.lease(owner, claims, until) == fits
        if fits:
            self.expiries[owner] = max(until, self.expiries[owner]) if self.leases.get(owner) else until
            self.leases.setdefault(owner, set()).update(wanted)

    @rule(owner=any_owner, keys=st.none() | st.lists(any_key, max_size=3))
    def release(self, owner, keys):
        self.ledger.release(owner, keys)
        self.leases.get(owner, set()).difference_update(SIZES if keys is None else keys)

    @rule(now=st.integers(0, 3))
    def expire(self, now):
        self.ledger.expire(now)
        self.leases = {owner: keys for owner, keys in self.leases.items() if self.expiries[owner] > now}

    @rule(claim=any_claim)
    def put(self, claim):
        self.store.add(claim.key)
        self.ledger.confirm(claim)

    @rule(key=any_key)
    def find_damaged(self, key):
        self.bad.add(key)
        self.ledger.forget(key)

    @rule(claims=st.lists(any_claim, max_size=3))
    def pin(self, claims):
        wanted = {claim.key for claim in claims}
        fits = size(self.pins | wanted) <= CAPACITY // 2 and size(self.held() | wanted) <= CAPACITY
        assert self.ledger.pin(claims) == fits
        self.pins |= wanted if fits else set()

    @rule(keys=st.lists(any_key, max_size=3))
    def unpin(self, keys):
        self.ledger.unpin(keys)
        self.pins -= set(keys)

    @rule(keys=st.sets(any_key))
    def change_behind_its_back_and_scan(self, keys):
        self.store = keys
        self.ledger.adopt([Stored(key, SIZES[key], 0.0) for key in sorted(keys)])

    @rule(size_bytes=st.integers(0, 30))
    def shed(self, size_bytes):
        before = self.ledger.cached_bytes
        self.ledger.shed(size_bytes)
        assert min(size_bytes, before) <= before - self.ledger.cached_bytes < size_bytes + max(SIZES.values())

    @rule()
    def clear(self):
        self.ledger.clear()
        self.pins.clear()
        assert self.ledger.cached_bytes == 0

    @rule()
    def delete(self):
        doomed = set(self.ledger.take_deletes())
        assert doomed & self.held() <= self.bad <= doomed
        self.store -= doomed
        self.bad.clear()
        assert all(self.ledger.has(key) or key in self.held() for key in self.store)

    @invariant()
    def it_promises_only_what_is_there_and_its_sums_are_right(self):
        known = set(filter(self.ledger.has, SIZES))
        assert known <= self.store - self.bad
        assert size(known | self.held()) <= CAPACITY
        assert self.ledger.leased_bytes == size(self.leased())
        assert self.ledger.pinned_bytes == size(self.pins)
        assert self.ledger.cached_bytes == size(known - self.held())

    def teardown(self):
        self.clear()
        self.expire(3)
        self.clear()
        self.delete()
        assert self.store == set()


TestLedgerAndStore = LedgerAndStore.TestCase
TestLedgerAndStore.settings = settings(max_examples=80, deadline=None, derandomize=True, database=None)
