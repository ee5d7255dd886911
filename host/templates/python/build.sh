#!/bin/sh
# Needs Python 3.11 or later.
set -eu
cd "$(dirname "$0")"
PATH="$PWD/.venv/bin:$PATH"
if ! command -v componentize-py >/dev/null; then
    python3 -m venv .venv
    .venv/bin/pip install -q -r requirements.txt
fi
componentize-py -d wit -w plugin componentize plugin -o plugin_name.wasm
