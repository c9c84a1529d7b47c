#!/bin/sh
# First start the server: streamcl serve --state runs/server --port 8000
set -e
url=${1:-http://127.0.0.1:8000}
post() { curl -sS --fail-with-body -H 'Content-Type: application/json' "$url/$1" -d "$2"; }

post learn '{"x": {"amount": 12.5, "country": "fr"}, "y": "ok", "id": "order-1"}'
# A batch. Its first record is a retry, and is not learned again.
post learn '[{"x": {"amount": 12.5, "country": "fr"}, "y": "ok", "id": "order-1"},
             {"x": {"amount": 9000}, "y": "fraud", "id": "order-2"}]'
# Predict now, and send the label later.
post predict '{"x": {"amount": 20, "country": "de"}, "id": "order-3"}'
post learn '{"y": "ok", "id": "order-3"}'
curl -sS --fail-with-body "$url/status"
