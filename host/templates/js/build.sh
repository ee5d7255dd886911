#!/bin/sh
# Needs Node.js 20 or later.
set -eu
cd "$(dirname "$0")"
PATH="$PWD/node_modules/.bin:$PATH"
command -v jco >/dev/null || npm install
jco componentize plugin.js --bundle --wit wit --disable fetch-event -o plugin_name.wasm
