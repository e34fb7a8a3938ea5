"""What was kept comes back, and nothing else does."""

import dataclasses
import json
import shutil
import uuid
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import catto_jax
from catto_jax.data.records import Pair
from catto_jax.runtime import files, hosts
from catto_jax.store import NO_STORE, Store, key_of

import tiny


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "REMOTE", ("memory://",))
    places = {"folder": tmp_path / "new", "bucket": f"memory://{uuid.uuid4().hex}/new"}
    return Store(places[request.param])


def test_values_come_back_however_they_were_put(store):
    store.put("a", {"x": np.arange(6).reshape(2, 3).T})
    store.put("b", [0.25, "é"])
    store.put_many({"c": 0, "d": {"y": []}, "e": {"x": np.ones(1)}})
    assert store.get("a")["x"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert store.get_many("bcdz") == {"b": [0.25, "é"], "c": 0, "d": {"y": []}}
    assert set(store.get_many()) == set("abcde") and store.get("z") is None


def test_work_is_done_once_and_looks_the_same_both_times(store):
    calls = []
    found = [store.cached("k", lambda: calls.append(1) or (1, {2: 3})) for _ in range(2)]
    assert found == [[1, {"2": 3}]] * 2 and calls == [1]


def test_inner_stores_are_apart(store):
    for each, value in ((store, 1), (store / "inner", 2)):
        each.put("a", value)
        each.put_many({"b": value})
    store.clear()
    assert not store.get_many() and (store / "inner").get_many() == {"a": 2, "b": 2}


def test_a_store_without_a_place_keeps_nothing():
    NO_STORE.put_many({"a": 1})
    assert [NO_STORE.cached("a", lambda n=n: n) for n in (2, 3)] == [2, 3]


@pytest.mark.parametrize("value", [{"x": np.arange(3)}, [1, 2]])
def test_a_file_with_any_byte_changed_or_cut_short_is_absent(tmp_path, value):
    Store(tmp_path).put("a", value)
    whole = (path := tmp_path / "a.entry").read_bytes()
    for i in range(len(whole)):
        for content in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(content)
            assert Store(tmp_path).get("a") is None


def test_a_line_with_any_byte_changed_or_cut_short_is_absent_and_spoils_no_other(tmp_path):
    store, path = Store.beside(tmp_path / "out"), tmp_path / "out.journal"
    store.put_many({"a": [0.25, 7]})
    whole = path.read_bytes()
    for i in range(1, len(whole)):
        for content in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(content)
            store.put_many({"b": 1})
            assert store.get_many() == store.get_many("a`b") == {"b": 1}


def test_a_misplaced_entry_is_absent(tmp_path):
    store = Store(tmp_path)
    (store / "one").put("a", 1)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    shutil.copy(tmp_path / "one" / "a.entry", tmp_path / "one" / "b.entry")
    assert (store / "one").get_many() == {"a": 1} and not (store / "two").get_many()


def test_a_store_may_be_moved(tmp_path):
    (Store(tmp_path / "old") / "inner").put("a", 1)
    assert (Store((tmp_path / "old").rename(tmp_path / "new")) / "inner").get("a") == 1


def test_other_processes_get_the_leaders_entries_and_write_none(tmp_path, monkeypatch):
    sent = []
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "leaders_bytes", lambda data: sent.append(data) or sent[0])
    for name in ("leader", "other"):
        monkeypatch.setattr(hosts, "is_leader", lambda name=name: name == "leader")
        store = Store(tmp_path / name)
        store.put_many({"a": [name], "b": {"x": np.array([len(name)])}})
        found = store.get_many()
        assert (found["a"], found["b"]["x"].tolist()) == (["leader"], [6])
    assert not store.folder.exists()
    assert store.unshared().cached("a", lambda: 1) == store.unshared().get("a") == 1


def test_a_releases_journal_is_read(tmp_path):
    (tmp_path / "out.journal").write_text("\n" + json.dumps(["a", [1]]))
    assert Store.beside(tmp_path / "out").get("a") == [1]


def test_keys_follow_all_of_the_content():
    long, changed = np.zeros(5000), np.zeros(5000)
    changed[2500] = 1  # Which its repr would hide.
    held = dataclasses.make_dataclass("Held", ["x"])
    parts = [long, changed, long.reshape(50, 100), long.view(int), held(long), held(changed), {1}]
    assert len(set(map(key_of, parts))) == len(parts)
    assert key_of({"a": 1, "b": jnp.ones(2)}) == key_of({"b": np.ones(2, np.float32), "a": 1})


def test_a_rows_key_is_the_same_in_any_file():
    assert key_of(Pair(0, "here", "Q", "a", "b")) == key_of(Pair(0, "there", "Q", "a", "b"))


@pytest.mark.parametrize("part", [Path("rows.jsonl"), len, np.array([len])])
def test_a_name_is_no_content(part):
    with pytest.raises(TypeError, match="no content"):
        key_of(part)


def test_a_models_key_follows_what_it_computes_and_not_its_place(model, tmp_path):
    def key(folder, dtype="float32"):
        return key_of(catto_jax.load(folder, dtype=dtype))

    copied = shutil.copytree(model(), tmp_path / "m")
    assert key(copied) == key(model()) != key(copied, "bfloat16")
    (copied / "generation_config.json").write_text('{"eos_token_id": [7]}')
    other = tiny.write_model(tmp_path / "other", "llama3", seed=1)
    assert len({key(model()), key(copied), key(other)}) == 3
