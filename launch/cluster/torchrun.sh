#!/bin/bash
# Run on every node, with NODE_RANK counting from 0:
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/cluster/torchrun.sh recipe.yaml parallel.zero=3
# RANKS_PER_NODE is one for each GPU unless it is set.
exec torchrun --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" --module vlm train "$@"
