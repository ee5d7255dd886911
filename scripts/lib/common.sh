# shellcheck shell=bash
# Sourced first by every script: stops on errors and moves to the project's root.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
export PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
export TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}"

# shellcheck source=scripts/lib/postgres.sh
. scripts/lib/postgres.sh
