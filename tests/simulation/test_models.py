"""The promises hold while models are updated, rolled back, put to sleep and removed, among all the other faults."""

from collections import Counter

from tests.simulation.models_world import ModelsWorld
from tests.simulation.world import World, run


def test_each_stream_ends_on_its_weights_and_what_is_unused_holds_nothing(seeds):
    changes = Counter()
    for seed in seeds[::2]:
        world = run(seed, World.traffic, ModelsWorld)
        changes += world.changes
        not_found = {"model_not_found"} if world.changes["_remove"] else set()
        assert world.endings.total() == 12
        assert set(world.endings) <= {"answered", "cancelled", "own deadline", *not_found}, f"seed {seed}"
    kinds = {"_update", "_roll_back", "_remove", "sleep", "wake", "resume on retired weights"}
    assert len(seeds) < 300 or changes.keys() == kinds, changes
