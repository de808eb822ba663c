"""Each buffer alone, with both of its sides in this process."""

import pickle
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from shmvec._memory.actions import ActionReader, ActionWriter
from shmvec._memory.channel import REQUEST_BYTES, Channel
from shmvec._memory.counters import HISTORY, Counters
from shmvec._memory.journal import Journal
from shmvec._memory.layout import Layout
from shmvec._memory.messages import Phase
from shmvec._memory.records import PICKLED, SPILLED, RecordReader, RecordWriter
from shmvec._memory.ring import Record, Ring, RingSpec
from shmvec._memory.serial import Serializer
from shmvec._os import SharedFile
from tests.helpers import assert_same
from tests.memory.test_data import SPACES, VALUES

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

    def carry(self, value):
        self.writer.write(1, value)
        self.reader.learn(self.forms, self.spills)
        self.forms.clear()
        return self.reader.read(Record.INFO, 2)

    @property
    def was_pickled(self):
        return self.reader.ids[Record.INFO, 2] in (PICKLED, SPILLED)


@given(st.lists(VALUES, max_size=6))
def test_any_run_of_records_arrives_as_it_was(values):
    records = Records()
    for value in values + values:
        assert_same(records.carry(value), value)


@pytest.mark.parametrize(
    ("value", "pickled"),
    [
        ({"mode": "frei ✓", "none": None, "long": "x" * 255}, False),
        ({"prob": 1.0, "action_mask": np.ones(6, np.int8)}, False),
        ({"episode": {"r": np.float64(1), "l": 3, "t": 0.5}}, False),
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
