"""Learn from a Kafka topic until SIGTERM: python kafka_job.py SERVERS TOPIC

Each message is JSON, such as {"x": {"amount": 12.5, "country": "fr"}, "y": "ok"}.
"""

import sys

import streamcl

servers, topic = sys.argv[1:]
runner = streamcl.Runner(streamcl.create(), state="runs/kafka-job", checkpoint_seconds=5)
metrics = streamcl.serve_metrics(runner, port=0)  # Give a fixed port for Prometheus to scrape.
print(f"Metrics are at http://127.0.0.1:{metrics.server_port}/metrics", flush=True)
runner.run(streamcl.KafkaSource(servers, topic))
print(runner.status()["samples"], "samples learned")
