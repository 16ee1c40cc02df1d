# shellcheck shell=bash
# Sourced by the other scripts: moves to the project's root and says where the test tools live.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
# Not under the home folder: Postgres refuses root, and the user that it runs as must read its programs.
export INLET_TEST_TOOLS=${INLET_TEST_TOOLS:-/var/tmp/inlet-tools}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
export PATH=$INLET_TEST_TOOLS/python/bin:$PATH
# With this, --no-default-features spares building a protoc.
export PROTOC=$INLET_TEST_TOOLS/protoc/bin/protoc
# No test may look for a cloud instance's credentials. Nothing listens on port 1.
export AWS_EC2_METADATA_DISABLED=true
export AWS_EC2_METADATA_SERVICE_ENDPOINT=http://127.0.0.1:1 AWS_METADATA_ENDPOINT=http://127.0.0.1:1
