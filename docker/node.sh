#!/bin/sh
# A Ray node that reports nothing outside: `tuner-node --head`, or `tuner-node --address HEAD:6379`.
# Other arguments go to `ray start`. This is for a container, since it writes to the home directory.
set -eu
: "${RAY_AUTH_TOKEN:?is needed, and must be the same on every node}"
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1
# Without this file, Ray asks the clouds' metadata addresses where it is.
echo '{}' >"$HOME/ray_bootstrap_config.yaml"
# Left to itself, it takes the address that has a route out, and a container may have none.
address=$(hostname -I | cut -d' ' -f1)
exec ray start --block --node-ip-address "$address" --object-store-memory 268435456 "$@"
