"""Each buffer alone, with both of its sides in this process."""

import collections
import enum
import itertools
import pickle
import sys
import tracemalloc
import types

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from shmvec._os import SharedFile
from shmvec._wire.actions import ActionReader, ActionWriter
from shmvec._wire.channel import REQUEST_BYTES, Channel
from shmvec._wire.counters import HISTORY, Counters, Phase
from shmvec._wire.journal import Journal
from shmvec._wire.layout import Layout
from shmvec._wire.records import PICKLED, SPILLED, RecordReader, RecordWriter
from shmvec._wire.ring import Record, Ring, RingSpec
from shmvec._wire.serial import Serializer
from shmvec.errors import SerializationError
from tests.helpers import assert_same
from tests.memory.test_data import SPACES, VALUES, Level, Point, Rights, Side

BOX = spaces.Box(0, 1, (2,))


def ring_of(observation=BOX, action=BOX, **shape):
    spec = RingSpec(Layout.of(observation), Layout.of(action), **{"num_envs": 3, **shape})
    return Ring(spec, SharedFile(), create=True)


@given(SPACES, SPACES, st.integers(1, 5), st.integers(1, 3), st.integers(1, 3))
def test_no_two_arrays_of_a_ring_overlap(observation, action, num_envs, width, slots):
    ring = ring_of(observation, action, num_envs=num_envs, width=width, slots=slots)
    arrays = [ring.rewards, ring.marks, ring.records, ring.action_codes, *ring.actions]
    arrays += [array for slot in (*ring.slots, ring.final) for array in slot]
    for i, array in enumerate(arrays):
        assert np.shares_memory(array, ring.memory) or not array.size
        assert not any(np.shares_memory(array, other) for other in arrays[:i])


class Records:
    def __init__(self):
        self.forms, self.spills, ring = [], {}, ring_of()
        serializer = Serializer("cloudpickle")
        self.writer = RecordWriter(
            ring, Record.INFO, range(1, 3), serializer, self.forms, self.spills
        )
        self.reader = RecordReader(ring)
        self.ring = ring

    def carry(self, value):
        self.writer.write(1, value)
        self.reader.learn(pickle.loads(pickle.dumps(self.forms)), self.spills)
        self.forms.clear()
        return self.reader.read(Record.INFO, 2)

    def other_readings(self):
        """The last record as a lock-step batch, a rollout and a cluster's trainer read it."""
        copy = self.ring.records[Record.INFO, 2, : self.writer.longest].tobytes()
        spill = self.spills.get(self.ring.spec.record_offset(Record.INFO, 2))
        yield self.reader.decode(copy, 1, [spill])[0]
        exported = self.reader.export([2])
        self.ring.records[:] = 0
        self.reader.store([2], exported)
        yield self.reader.read(Record.INFO, 2)
        if self.reader.ids[Record.INFO, 2] != SPILLED:
            self.ring.records[Record.INFO, :2] = self.ring.records[Record.INFO, 2]
            yield from self.reader.read_all(Record.INFO)

    @property
    def pickled_whole(self):
        return self.reader.ids[Record.INFO, 2] in (PICKLED, SPILLED)

    @property
    def was_pickled(self):
        """As a whole or in part."""
        if self.pickled_whole:
            return True
        form = repr(self.reader.schemas[self.reader.ids[Record.INFO, 2]].form)
        return "'object'" in form or "'anything'" in form


@pytest.mark.long
@given(st.lists(VALUES, max_size=6))
def test_any_run_of_records_arrives_as_it_was(values):
    records = Records()
    for value in values + values:
        assert_same(records.carry(value), value)
        for reading in records.other_readings():
            assert_same(reading, value)


@pytest.mark.long
@given(st.lists(st.fixed_dictionaries({"a": VALUES, "b": VALUES}), min_size=5, max_size=10))
def test_infos_with_the_same_keys_and_changing_values_arrive_as_they_were(infos):
    records = Records()
    for info in infos + infos:
        assert_same(records.carry(info), info)
        for reading in records.other_readings():
            assert_same(reading, info)


@given(st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=3), max_size=10))
def test_parts_are_one_object_exactly_where_they_were(choices):
    shared = [1.0]
    parts = [shared, [1.0], np.ones(2), np.ones(2), {"x": shared}, types.SimpleNamespace(x=shared)]

    def identities(info):
        found = [*info.values()]
        found += [x["x"] for x in found if type(x) is dict]
        found += [x.x for x in found if type(x) is types.SimpleNamespace]
        return [x is y for x in found for y in found]

    records = Records()
    for choice in choices:
        info = {key: parts[i] for key, i in zip("abc", choice, strict=True)}
        found = records.carry(info)
        assert_same(found, info)
        assert identities(found) == identities(info)


def test_an_info_that_contains_itself_still_does():
    records, info = Records(), {"other": types.SimpleNamespace()}
    records.carry(info)
    info["other"].owner = info
    found = records.carry(info)
    assert found["other"].owner is found
    info["other"] = info
    found = records.carry(info)
    assert found["other"] is found


def test_an_odd_value_is_pickled_alone_and_only_while_it_is_odd():
    records = Records()
    for odd in ({1, 2}, 2**70, "x" * 999):
        info = {"reward": np.float32(1), "odd": odd}
        assert_same(records.carry(info), info)
        assert records.was_pickled and not records.pickled_whole
    for plain in (1.0, "x", [1], Side.LEFT):
        records = Records()
        records.carry({"reward": np.float32(1), "odd": {1}})
        info = {"reward": np.float32(1), "odd": plain}
        assert_same(records.carry(info), info)
        assert not records.was_pickled


def test_values_whose_types_keep_changing_need_few_schemas_and_no_pickle():
    records, numbers = Records(), [1, -0.5, np.float64(2), None, np.float32(3), True]
    for again in (False, True):
        for n, (a, b, c) in enumerate(itertools.product(numbers, repeat=3)):
            info = {"a": a, "b": {"b": b}, "c": c, "text": "x" * n}
            assert_same(records.carry(info), info)
            assert not (again and records.was_pickled)
    assert len(records.reader.schemas) < 12
    info["a"] = 2**53 + 1
    assert_same(records.carry(info), info)


def test_keys_that_are_equal_keep_their_types():
    records = Records()
    for key in ("a", np.str_("a"), 1, True, 1.0, Level.LOW, np.int64(1)):
        assert_same(list(records.carry({key: 0})), [key])


def test_copies_of_a_class_share_a_schema_and_arrive_as_the_readers_class(monkeypatch):
    def load_module():
        module = types.ModuleType("copied")
        module.Mood = enum.Enum("Mood", "CALM WILD", module="copied")
        monkeypatch.setitem(sys.modules, "copied", module)
        return module

    records, home = Records(), load_module()
    for _ in range(20):
        copy = load_module()
        records.writer.write(1, {"pair": (copy.Mood.WILD, 2)})
    assert len(records.forms) == 2  # They are the form and the member.
    assert not records.reader.is_self_contained(Record.INFO, 2)
    monkeypatch.delitem(sys.modules, "copied")  # A cluster's node doesn't have the module.
    records.reader.learn(pickle.loads(pickle.dumps(records.forms)), {})
    with pytest.raises(SerializationError, match=r"env 2: a result could not be unpickled"):
        records.reader.read(Record.INFO, 2)
    monkeypatch.setitem(sys.modules, "copied", home)
    assert_same(records.reader.read(Record.INFO, 2), {"pair": (home.Mood.WILD, 2)})


def test_a_member_that_a_dead_worker_never_announced_is_not_readable():
    records = Records()
    records.carry({"side": Side.LEFT})
    assert records.reader.is_self_contained(Record.INFO, 2)
    records.writer.write(1, {"side": Side.RIGHT})
    assert not records.reader.is_self_contained(Record.INFO, 2)


@pytest.mark.parametrize(
    ("value", "pickled"),
    [
        ({"mode": "frei ✓", "none": None, "long": "x" * 255}, False),
        ({"prob": 1.0, "action_mask": np.ones(6, np.int8)}, False),
        ({"episode": {"r": np.float64(1), "l": 3, "t": 0.5}}, False),
        ({"side": Side.LEFT, "level": Level.LOW, "rights": Rights.READ | Rights.WRITE}, False),
        ({"list": [0.5] * 16, "tuple": (np.float32(1), "a")}, False),
        ({"list": [0.5] * 100, "tuple": (np.float32(1),) * 100}, True),
        ({1: b"raw", Side.LEFT: np.str_("a"), (0, 1): np.array(True)}, True),
        (collections.OrderedDict(at=Point(1, [2.0])), True),
        ({"text": "x" * 256}, True),
        ({"surrogate": "\ud800"}, True),
        ({"huge": 2**70}, True),
        ({"array": np.ones(1000)}, True),
    ],
)
def test_what_travels_without_a_pickle(value, pickled):
    records = Records()
    assert_same(records.carry(value), value)
    assert records.was_pickled == pickled


def test_a_text_that_outgrows_its_room_is_not_cut():
    records = Records()
    for length in (0, 63, 64, 255, 256, 3):
        assert records.carry({"text": "a" * length}) == {"text": "a" * length}
    assert not records.was_pickled


def test_an_info_whose_keys_keep_growing_gets_few_schemas_and_keeps_no_memory():
    records, info = Records(), {}
    tracemalloc.start()
    for size in range(600):
        info[f"key{size}"] = size
        assert records.carry(info) == info
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(records.reader.schemas) <= 8 and kept < 1e6
    for _ in range(1200):
        records.carry({"steady": 1})
    assert not records.was_pickled


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["f2", "f4", "f8", "i1"])), min_size=1)
)
def test_each_row_keeps_the_dtype_of_its_own_action(sends):
    ring, expected = ring_of(), {}
    writer, reader = ActionWriter(ring), ActionReader(ring, range(3))
    for t, (row, dtype) in enumerate(sends):
        expected[row] = np.array([t % 9, 1], dtype)
        writer.write(expected[row][None], [row], by_env=False)
    assert_same({row: reader.read(row, []) for row in expected}, expected)


def test_a_mailbox_carries_any_size_and_shrinks_again():
    trainer = Channel(SharedFile(), 2)
    worker = Channel(trainer.file)
    for size in (0, 5_000_000, 3):
        trainer.write(REQUEST_BYTES, b"x" * size)
        assert worker.read(REQUEST_BYTES) == b"x" * size
    assert len(trainer.file.read(10**7, 0)) < 5_000_000


@given(st.lists(st.none() | st.binary(max_size=80), max_size=60))
def test_a_journal_keeps_its_order_round_the_circle_and_refuses_what_would_overwrite(steps):
    journal, waiting = Journal(np.zeros(256 + 200, np.uint8)), []
    for entry in [*steps, None]:
        if entry is None:
            assert journal.take() == waiting and not journal.has_entries
            waiting = []
            continue
        fits = sum(len(pickle.dumps(x)) for x in [*waiting, entry]) <= 200
        assert journal.append(entry) == fits
        waiting += [entry] * fits


@pytest.mark.parametrize("rounds", [1, HISTORY, 2 * HISTORY + 5])
def test_counters_add_up_stamps_and_pass_to_a_new_worker(rounds):
    old, new = (Counters(np.zeros(Counters.size(2), np.uint8), 2) for _ in range(2))
    for t in range(rounds):
        np.asarray(old.history[t % HISTORY])[:3] = 10 * t + np.array([1, 2, 5])
        old.rounds[0] += 1
        if t % HISTORY == HISTORY - 1:
            old.add_up_history(2)
    assert old.activity(2)[:2] == (1, Phase.STEP)
    old.began[Phase.RESET][0] = 1e6
    assert old.activity(2) == (0, Phase.RESET, 1e6)
    new.take_over(old)
    assert new.activity(2) is None
    for counters in (old, new):
        assert counters.step_times(2) == [rounds, 3 * rounds] and counters.steps(1) == rounds
