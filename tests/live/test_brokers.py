"""Redis Streams against a real server, and Kafka against librdkafka's mock cluster."""

import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import confluent_kafka as kafka
import pytest
import redis
from helpers import events, feed, free_port, needs, small_learner, started, state_of, until
from hypothesis import given
from hypothesis import strategies as st

import streamcl
from streamcl.learner.corrections import Correction
from streamcl.live.partitions import Partitions
from streamcl.live.records import Record

STREAM = events(90)
MESSAGES = [json.dumps({"x": x, "y": y}) for x, y in STREAM]


@contextmanager
def consuming(folder, source, records):
    """Runs until that many records are taken. No checkpoint is written before the block ends."""
    runner = streamcl.Runner(small_learner(), folder, checkpoint_seconds=3600)
    (thread := threading.Thread(target=runner.run, args=[source])).start()
    try:
        until(lambda: runner.status()["records"] >= records)
        yield runner
    finally:
        runner.stop()
        thread.join()


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    with started("redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", tmp_path):
        url = f"redis://127.0.0.1:{port}"

        def is_up():
            with suppress(redis.ConnectionError):
                return redis.Redis.from_url(url).ping()

        until(is_up)
        yield url


@needs("redis-server")
def test_redis_entries_are_acknowledged_only_once_durable(redis_url, tmp_path):
    client, state, crashed = redis.Redis.from_url(redis_url), tmp_path / "a", tmp_path / "b"

    def send(messages):
        for message in messages:
            client.xadd("events", {"record": message})

    def source():
        return streamcl.RedisSource(redis_url, "events")

    def unacknowledged():
        return client.xpending("events", "streamcl")["pending"]

    send([*MESSAGES[:30], "not JSON"])
    with consuming(state, source(), 31):
        assert unacknowledged() == 31
    assert unacknowledged() == 0
    assert "not JSON" in (state / "dead-letters.jsonl").read_text()

    # As after a crash: these were delivered, and no checkpoint holds them.
    send(MESSAGES[30:60])
    client.xreadgroup("streamcl", "streamcl", {"events": ">"})
    with consuming(state, source(), 61) as runner:
        client.client_kill_filter(_type="normal", skipme=True)
        send(MESSAGES[60:])
        until(lambda: runner.status()["records"] == 91)
    expected = state_of(feed(small_learner(), STREAM))
    assert (state_of(runner.learner), unacknowledged()) == (expected, 0)

    # The checkpoint decides, even if Redis forgets what was acknowledged.
    shutil.copytree(state, crashed)
    client.xgroup_destroy("events", "streamcl")
    send(["{}"])
    with consuming(crashed, source(), 92) as runner:
        assert runner.status()["records"] == 92
    assert state_of(runner.learner) == expected


@needs("redis-server")
def test_a_source_needs_a_state_folder_and_a_stream(redis_url):
    with pytest.raises(ValueError, match="give state="):
        streamcl.Runner().run(streamcl.RedisSource(redis_url, "events"))
    redis.Redis.from_url(redis_url).set("plain", 1)
    with pytest.raises(ConnectionError, match="WRONGTYPE"):
        streamcl.RedisSource(redis_url, "plain")


@pytest.fixture
def cluster():
    return new_cluster()


def new_cluster():
    producer = kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = producer.list_topics(timeout=30).brokers.values()

    def send(messages, partitions=1):
        for number, message in enumerate(messages):
            producer.produce("events", message, partition=number % partitions)
        assert producer.flush(30) == 0

    return f"{broker.host}:{broker.port}", send


def committed(servers, offsets=()):
    consumer = kafka.Consumer({"bootstrap.servers": servers, "group.id": "streamcl"})
    if offsets:
        consumer.commit(offsets=offsets, asynchronous=False)
    found = consumer.committed([kafka.TopicPartition("events", n) for n in range(4)], 30)
    consumer.close()
    return [max(0, partition.offset) for partition in found]


def test_kafka_offsets_are_committed_only_once_durable(cluster, tmp_path):
    servers, send = cluster
    send([*MESSAGES[:30], None])
    with consuming(tmp_path, streamcl.KafkaSource(servers, "events"), 31):
        assert committed(servers) == [0, 0, 0, 0]
    assert committed(servers) == [31, 0, 0, 0]

    # As after a crash between the checkpoint and its commit.
    committed(servers, [kafka.TopicPartition("events", 0, 5)])
    send(MESSAGES[30:])
    with consuming(tmp_path, streamcl.KafkaSource(servers, "events"), 91) as runner:
        assert runner.status()["records"] == 91
    assert state_of(runner.learner) == state_of(feed(small_learner(), STREAM))


@pytest.mark.slow
def test_the_kafka_example_reads_every_partition_and_stops_on_sigterm(cluster, tmp_path):
    servers, send = cluster
    send(MESSAGES, partitions=3)
    example = Path(__file__).parents[2] / "examples" / "kafka_job.py"
    command = sys.executable, example, servers, "events"
    with started(*command, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        until(lambda: job.poll() is not None or committed(servers) == [30, 30, 30, 0])
        job.terminate()
        assert "90 samples learned" in job.communicate(timeout=60)[0]
        assert job.returncode == 0


def added(client, messages, **options):
    for message in messages:
        client.xadd("events", {"record": message}, **options)


@needs("redis-server")
@pytest.mark.parametrize("options", ["", "?protocol=3&decode_responses=True"])
def test_the_checkpoint_alone_decides_where_redis_goes_on(options, redis_url, tmp_path):
    client, source = (
        redis.Redis.from_url(redis_url),
        partial(streamcl.RedisSource, redis_url + options),
    )
    for start, end in ((0, 30), (30, 60)):
        added(client, MESSAGES[start:end])
        with consuming(tmp_path / "state", source("events"), end):
            pass
        shutil.copytree(tmp_path / "state", tmp_path / str(end))
    added(client, MESSAGES[60:70])
    for folder in ("30", "new"):
        with consuming(tmp_path / folder, source("events"), 70) as runner:
            assert runner.status()["gaps"] == 0
        assert state_of(runner.learner) == state_of(feed(small_learner(), STREAM[:70]))


@needs("redis-server")
def test_trimmed_entries_are_counted_and_a_full_server_is_still_read(redis_url, tmp_path, caplog):
    added(client := redis.Redis.from_url(redis_url), MESSAGES[:30])
    with consuming(tmp_path, streamcl.RedisSource(redis_url, "events"), 30):
        pass
    added(client, MESSAGES[30:], maxlen=35, approximate=False)
    client.xgroup_destroy("events", "streamcl")
    client.config_set("maxmemory", 1)
    with consuming(tmp_path, streamcl.RedisSource(redis_url, "events"), 65) as runner:
        assert (runner.status()["missed"], runner.status()["running"]) == (25, True)
    assert "25 records are missed" in caplog.text


@pytest.mark.parametrize("count", [10, 50], ids=["shorter", "longer"])
def test_a_kafka_topic_that_was_made_anew_is_read_from_its_start(count, cluster, tmp_path):
    servers, send = cluster
    send([*MESSAGES[:29], None])
    with consuming(tmp_path, streamcl.KafkaSource(servers, "events"), 30):
        pass
    assert "tombstone" in (tmp_path / "dead-letters.jsonl").read_text()
    servers, send = new_cluster()
    send(MESSAGES[30 : 30 + count])
    source = streamcl.KafkaSource(servers, "events", config={"auto.offset.reset": "error"})
    with consuming(tmp_path, source, 30 + count) as runner:
        assert (runner.status()["samples"], runner.status()["gaps"]) == (29 + count, 1)


def test_a_new_state_folder_reads_what_its_kafka_group_has_passed(cluster, tmp_path):
    servers, send = cluster
    send(MESSAGES)
    committed(servers, [kafka.TopicPartition("events", 0, 80)])
    with consuming(tmp_path, streamcl.KafkaSource(servers, "events"), 90) as runner:
        assert runner.status()["samples"] == 90


@pytest.mark.slow
def test_records_that_kafka_has_dropped_are_counted_while_it_reads(cluster):
    """The mock broker keeps only the last few megabytes of a partition."""
    servers, send = cluster
    send(MESSAGES[:1])
    source = streamcl.KafkaSource(servers, "events", config={"queued.max.messages.kbytes": 1})
    records = filter(None, source.read({}))
    next(records)
    for _ in range(40):
        send([b"x" * 500_000])
    taken = 1
    for record in records:
        taken += 1
        if record.position[1].startswith("40/"):
            break
    source.close()
    assert source.missed == 41 - taken > 0


def test_a_correction_does_not_overtake_its_sample_on_another_partition(cluster, tmp_path):
    servers, _ = cluster
    producer = kafka.Producer({"bootstrap.servers": servers})
    backlog = [*MESSAGES * 8, json.dumps({"x": STREAM[0][0], "y": "secret", "key": "k"})]
    for partition, messages in enumerate((backlog, ['{"forget": {"keys": ["k"]}}', *MESSAGES])):
        for message in messages:
            producer.produce("events", message, partition=partition)
        assert producer.flush(30) == 0
    with consuming(tmp_path, streamcl.KafkaSource(servers, "events"), 812) as runner:
        assert "secret" not in runner.learner.classes
    assert committed(servers) == [721, 91, 0, 0]


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=20), st.randoms())
def test_every_record_that_was_sent_before_a_correction_comes_before_it(sent, rng):
    logs = {n: [when for when, (own, _) in enumerate(sent) if own == n] for n in range(3)}
    (partitions := Partitions()).reached = dict.fromkeys(logs, 0)
    order = []
    while behind := [n for n in logs if partitions.reached[n] < len(logs[n])]:
        when = logs[number := rng.choice(behind)][offset := partitions.reached[number]]
        correction = Correction("forget") if sent[when][1] else None
        partitions.add(number, offset, when, Record(id=when, correction=correction))
        partitions.note_ends({n: len(log) for n, log in logs.items()})
        order += [record.id for record in partitions.released()]
    assert sorted(order) == list(range(len(sent)))
    for place, when in enumerate(order):
        assert not sent[when][1] or set(order[:place]) >= set(range(when))


def test_a_kafka_broker_that_does_not_answer_shows_in_the_status(cluster, tmp_path, monkeypatch):
    servers, send = cluster
    send(MESSAGES)
    monkeypatch.setattr("streamcl.live.kafka.QUIET_SECONDS", 0)
    with consuming(tmp_path, source := streamcl.KafkaSource(servers, "events"), 90) as runner:
        real = source._consumer
        source._consumer = mock.Mock(wraps=real, get_watermark_offsets=lambda *_: None)
        until(lambda: runner.status()["connected"] is False)
        assert 'streamcl_source_connected{learner="default"} 0.0' in runner.metrics()
        source._consumer = real
        until(lambda: runner.status()["connected"])


@needs("redis-server")
def test_redis_is_read_on_after_a_crash_and_while_it_refuses_writes(redis_url, tmp_path):
    client = redis.Redis.from_url(redis_url)
    added(client, MESSAGES[:30])
    with consuming(tmp_path / "state", streamcl.RedisSource(redis_url, "events"), 30) as runner:
        saved = client.xrange("events", count=20)
        with client.pipeline() as crash:
            crash.delete("events")
            for entry, fields in saved:
                crash.xadd("events", fields, entry)
            crash.execute()
        until(lambda: runner.status()["gaps"] == 1)
        time.sleep(0.002)  # An id is the server's time in milliseconds.
        added(client, MESSAGES[30:40])
        until(lambda: runner.status()["records"] == 40)
    added(client, MESSAGES[40:50])
    (tmp_path / "dump.rdb").mkdir()  # So that a save fails.
    client.bgsave()
    until(lambda: client.info()["rdb_last_bgsave_status"] == "err")
    with pytest.raises(redis.ResponseError, match="MISCONF"):
        client.set("a", 1)
    with consuming(tmp_path / "state", streamcl.RedisSource(redis_url, "events"), 50) as runner:
        assert (runner.status()["samples"], runner.status()["connected"]) == (50, True)
    client.config_set("save", "")


@needs("redis-server")
def test_a_pool_gives_each_record_once_to_the_learner_that_it_names(redis_url, tmp_path):
    client = redis.Redis.from_url(redis_url)
    records = [
        {"x": x, "y": y, "id": n, "learner": "abc"[n % 3]} for n, (x, y) in enumerate(STREAM)
    ]
    records += [{"learner": "a", "forget": {"keys": [3]}}, {"learner": "b", "x": 5, "y": "bad"}]
    for record in (*records, {"x": STREAM[0][0], "y": "unnamed"}):
        client.xadd("events", {"record": json.dumps(record)})

    @contextmanager
    def reading(folder):
        pool = streamcl.Pool(folder, max_open=2, checkpoint_seconds=3600, device="cpu")
        source = streamcl.RedisSource(redis_url, "events")
        (thread := threading.Thread(target=pool.run, args=[source])).start()
        try:
            until(lambda: sum(number for _, number in pool._positions.values()) == 93)
            pool.flush()
            yield pool
        finally:
            pool.stop()
            thread.join()

    def counts(pool):
        return {row["name"]: row["samples"] for row in pool.learners()}

    with reading(tmp_path / "a") as pool:
        assert counts(pool) == {"a": 30, "b": 30, "c": 30, "default": 1}
        until(lambda: len(pool._tenants.open_names()) <= 2)
        shutil.copytree(tmp_path / "a", tmp_path / "killed")
    with reading(tmp_path / "killed") as pool:
        assert counts(pool) == {"a": 30, "b": 30, "c": 30, "default": 1}
        assert pool["a"].status()["stored"] == 29
        assert len(list(tmp_path.glob("killed/learners/*/dead-letters.jsonl"))) == 1
        del pool["c"]
        shutil.copytree(tmp_path / "killed", tmp_path / "again")
    with reading(tmp_path / "again") as pool:
        assert list(pool) == ["a", "b", "default"]
    assert client.xpending("events", "streamcl")["pending"] == 0
