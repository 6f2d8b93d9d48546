# accelerate only starts the ranks. Precision and sharding are the recipe's.
#   accelerate launch --config_file launch/cluster/accelerate.yaml --num_processes 8 -m vlm train recipe.yaml
# On several machines, add --num_machines, --machine_rank, --main_process_ip and --main_process_port.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # on CPUs too, where any other type starts a single process
num_machines: 1
num_processes: 8
mixed_precision: "no"
