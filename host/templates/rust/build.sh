#!/bin/sh
# Needs Rust 1.88 or later.
set -eu
cd "$(dirname "$0")"
[ -d "$(rustc --print target-libdir --target wasm32-wasip2)" ] || rustup target add wasm32-wasip2
cargo build --release --target wasm32-wasip2
cp "${CARGO_TARGET_DIR:-target}/wasm32-wasip2/release/plugin_name.wasm" .
