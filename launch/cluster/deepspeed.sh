#!/bin/bash
# Starts a rank on every GPU of this machine, or of the machines in HOSTFILE (lines such as "node0 slots=8"):
#   HOSTFILE=hosts launch/cluster/deepspeed.sh recipe.yaml parallel.deepspeed=launch/cluster/zero3.json
# The launcher works with either engine. It kills the ranks 30 seconds after a signal, which may cut a save short.
# Other machines get GLOO_SOCKET_IFNAME and HF_* only from the file .deepspeed_env.
exec deepspeed ${HOSTFILE:+--hostfile "$HOSTFILE"} ${RANKS_PER_NODE:+--num_gpus "$RANKS_PER_NODE"} \
    --master_port "${MASTER_PORT:-29500}" --module vlm train "$@"
